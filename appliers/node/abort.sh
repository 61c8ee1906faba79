# shellcheck shell=bash
# Aborts the ranks of one run on this node, and prints how many supervisors it found.
#
# The scripts get SIGTERM and their grace period, as on a stop, but the result is `aborted` and not `interrupted`.
# So the node itself remembers a `cancel` that could not be written to state.
#
# Settings: CFG_RUN_ARGUMENT, the argument that the supervisors of this run have.

source "${BASH_SOURCE%/*}/control.sh"

count=0
# shellcheck disable=SC2013,SC2154 # these paths are single words, and the setting comes before this script
for file in $(grep -lsF -- "$CFG_RUN_ARGUMENT" /proc/[0-9]*/cmdline); do
  if { read -r -d '' _ && IFS= read -r -d '' script; } 2>/dev/null <"$file" && [[ $script == */supervisor.sh ]]; then
    request_stop "${script%/*/*}" USR2 >/dev/null
    count=$((count + 1))
  fi
done
echo "$count"
