# shellcheck shell=bash
# What skyops does to the nodes on a host, local or remote. It must also run on macOS, with its bash 3.2.
#
# A function answers with lines of "skyops:WORD TEXT", which tell its answer from whatever else a login prints.

source "${BASH_SOURCE%/*}/../node/control.sh"

# run_commands: runs the commands on standard input in order, and stops at the first that fails.
# A command is the number of its words and then those words, each ended by a NUL byte.
run_commands() {
  local word words=() next=0 length
  while IFS= read -r -d '' word; do
    words+=("$word")
  done
  while ((next < ${#words[@]})); do
    length=${words[next]}
    if ((next + length >= ${#words[@]})); then
      echo "the request was cut off" >&2
      return 1
    fi
    "${words[@]:next+1:length}" || return
    next=$((next + 1 + length))
  done
}

# make_folders PATH...
make_folders() {
  mkdir -p -- "$@"
}

# remove_trees PATH...: read-only folders go too. rm follows no link, so a mounted volume is safe.
remove_trees() {
  local path
  for path in "$@"; do
    if ! rm -rf -- "$path" 2>/dev/null; then
      chmod -R u+rwX "$path"
      rm -rf -- "$path" || return
    fi
  done
}

# link_volume VOLUME_FOLDER SUB_PATH LINK...: this is how a node mounts a volume. SUB_PATH may be empty.
link_volume() {
  local volume=$1 target=$1${2:+/$2} link
  shift 2
  if [ ! -d "$volume" ]; then
    echo "the folder of a volume is gone: $volume" >&2
    return 1
  fi
  [ -d "$target" ] || mkdir -p -- "$target" || return
  for link in "$@"; do
    if [ -e "$link" ] && [ ! -L "$link" ]; then
      echo "$link is where a volume is to be mounted. Move it away." >&2
      return 1
    fi
    [ -d "${link%/*}" ] || mkdir -p -- "${link%/*}" || return
    ln -sfn -- "$target" "$link" || return
  done
}

# stop_ranks FOLDER...: stop_rank for all of them at once. Answers with the seconds that each may still take.
stop_ranks() {
  local folder seconds pid pids=()
  for folder in "$@"; do
    { seconds=$(stop_rank "$folder") && echo "skyops:seconds $seconds"; } &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do
    wait "$pid" || return
  done
}

# reset_keepers ACTIVITY_FOLDER NODE_FOLDER...: lets keepers start again in the folders of some that have ended.
reset_keepers() {
  local folder records=("$1/idle" "$1/quiet")
  for folder in "${@:2}"; do
    records+=("$folder/start")
  done
  rm -f -- "${records[@]}"
}
