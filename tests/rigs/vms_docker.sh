#!/bin/bash
# The docker of a guest: one image, and containers that are namespaces and a chroot.
set -eu
IMAGE=rig/busybox:1 STORE=/var/lib/docker LIVE=/run/rig/containers
export PATH=/usr/sbin:/usr/bin
die() { echo "${*:2}" >&2; exit "$1"; }
[[ -p /run/rig/control ]] || die 1 "Cannot connect to the Docker daemon. Is the docker daemon running?"
((EUID == 0)) || die 1 "permission denied while trying to connect to the Docker daemon socket"

known() { # STATUS IMAGE
  [[ ${2#docker.io/} == "$IMAGE" ]] ||
    die "$1" "Error response from daemon: pull access denied for ${2%:*}, repository does not exist"
}
load() {
  name=$1 root=$STORE/$1/root
  [[ -f $STORE/$name/config ]] || die 1 "Error response from daemon: No such container: $name"
  # shellcheck source=/dev/null
  source "$STORE/$name/config"
}
running() { [[ -f $LIVE/$name ]] && read -r pid <"$LIVE/$name" && [[ /proc/$pid/root -ef $root ]]; }
has_program() { [[ $1 == /* ]] || set -- "/bin/$1" "$2"; [[ -e $2$1 || -L $2$1 ]]; }
missing() { echo "OCI runtime failed: exec: \"$1\": executable file not found in \$PATH" >&2; exit 127; }
as_user() { # sets `become`, which ends in the container's root with the image's environment
  local home=/
  [[ ${user%:*} != root && ${user%:*} != 0 ]] || home=/root
  become=(env -i PATH=/bin "HOME=$home" "HOSTNAME=$HOSTNAME" "$@" /usr/sbin/chroot "--userspec=$user" "$root")
}

boot() { # in the new namespaces. $STORE is a private mount, so only an rshared volume shows mounts to the guest
  local volume source target mode node
  mount -t proc proc "$root/proc"
  mount --bind -o ro "$root/proc/sys" "$root/proc/sys"
  mount -t sysfs -o ro sysfs "$root/sys"
  mount -t tmpfs -o mode=755 tmpfs "$root/dev"
  for node in null zero full random urandom tty fd stdin stdout stderr ptmx ${privileged:+fuse}; do
    nodes+=("/dev/$node")
  done
  cp -a "${nodes[@]}" "$root/dev/"
  for volume in /dev/pts:/dev/pts /dev/shm:/dev/shm /etc/hosts:/etc/hosts "${volumes[@]}"; do
    IFS=: read -r source target mode <<<"$volume"
    [[ -e $source ]] || mkdir -p "$source"
    if [[ -d $source ]]; then mkdir -p "$root$target"; else mkdir -p "$root${target%/*}"; : >>"$root$target"; fi
    mount --rbind "--make-${mode:-rprivate}" "$source" "$root$target"
  done
  has_program "${command[0]}" "$root" || missing "${command[0]}"
  as_user
  [[ $privileged ]] || become=(setpriv --bounding-set -sys_admin "${become[@]}")
  exec "${become[@]}" "${command[@]}" >>"$STORE/$name/log" 2>&1
}

start() {
  local child log=$STORE/$name/errors
  ! running || return 0
  mkdir -p $LIVE
  setsid unshare --mount --propagation unchanged "${spaces[@]}" "$0" _boot "$name" </dev/null >"$log" 2>&1 &
  child=$!
  while [[ -e /proc/$child ]]; do
    pid=$child
    [[ ${spaces[*]} != *--pid* ]] || read -r pid _ <"/proc/$child/task/$child/children" || true
    if [[ $pid && /proc/$pid/root -ef $root ]]; then echo "$pid" >"$LIVE/$name"; return; fi
    sleep 0.01
  done 2>/dev/null
  wait $child || [[ ! -s $log ]] || die 127 "docker: Error response from daemon: $(<"$log")"
}

run() {
  local detach='' entrypoint='' network=--net ipc=--ipc pid='--pid --fork' flag
  name=c$RANDOM$RANDOM user=0:0 privileged='' volumes=()
  while [[ ${1:-} == -* ]]; do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    flag=$1; shift
    case "$flag ${1:-}" in
      "-d "* | "--detach "*) detach=1; continue ;;
      "--privileged "*) privileged=1; continue ;;
      "--init "*) continue ;;
      "--network host") network= ;;
      "--ipc host") ipc= ;;
      "--pid host") pid= ;;
      "--gpus all") ;;
      "--name "?*) name=$1 ;;
      "--user "?* | "-u "?*) user=$1 ;;
      "--entrypoint "*) entrypoint=$1 ;;
      "-v "* | "--volume "*)
        [[ $1 =~ ^/[^:]*:/[^:]+(:rshared)?$ ]] || die 125 "docker: invalid volume specification: '$1'"
        volumes+=("$1") ;;
      *) die 125 "unknown flag: $flag" ;;
    esac
    shift
  done
  [[ $detach && $# != 0 ]] || die 125 "docker: the stand-in needs -d and an image"
  [[ $name =~ ^[a-zA-Z0-9][a-zA-Z0-9_.-]+$ ]] || die 125 "docker: Invalid container name ($name)"
  known 125 "$1"; shift
  # shellcheck disable=SC2206 # each holds options, or nothing
  command=(${entrypoint:+"$entrypoint"} "$@") spaces=($network $ipc $pid) root=$STORE/$name/root
  ((${#command[@]})) || command=(/bin/sh)
  mkdir "$STORE/$name" 2>/dev/null ||
    die 125 "docker: Error response from daemon: Conflict. The container name \"/$name\" is already in use."
  cp -a /usr/share/rig/busybox "$root"
  declare -p user privileged volumes command spaces | sed 's/^declare /declare -g /' >"$STORE/$name/config"
  start
  echo "$name" | sha256sum | cut -c-64
}

execute() {
  local input='' terminal='' variables=()
  while [[ ${1:-} == -* ]]; do
    case $1 in
      -i) input=1 ;;
      -t) terminal=1 ;;
      -it | -ti) input=1 terminal=1 ;;
      -e) [[ $2 == *=* ]] && variables+=("$2") || [[ ! -v $2 ]] || variables+=("$2=${!2}"); shift ;;
      *) die 125 "unknown flag: $1" ;;
    esac
    shift
  done
  (($# >= 2)) || die 1 '"docker exec" requires at least 2 arguments.'
  load "$1"; shift
  running || die 1 "Error response from daemon: container $name is not running"
  [[ ! $input || ! $terminal || -t 0 ]] || die 1 "the input device is not a TTY"
  has_program "$1" "/proc/$pid/root" || missing "$1"
  [[ $input ]] || exec </dev/null
  as_user "${variables[@]}" ${terminal:+TERM=xterm}
  [[ $privileged ]] || become=(setpriv --bounding-set -sys_admin "${become[@]}")
  become=(nsenter -t "$pid" -m -n -i -p "${become[@]}")
  [[ $terminal ]] || become=(setsid -f -w "${become[@]}") # Docker passes no signal on to the command
  exec "${become[@]}" "$@"
}

case "${1:-} $#" in
  "pull 2") known 1 "$2"; echo "docker.io/$IMAGE" ;;
  "start 2") load "$2"; start; echo "$name" ;;
  "run "*) run "${@:2}" ;;
  "exec "*) execute "${@:2}" ;;
  "_boot 2") load "$2"; boot ;;
  *) die 1 "docker: the stand-in does not know: $*" ;;
esac
