# shellcheck shell=bash
# Where a rank's output goes: to one file for each stream or, where the infra keeps logs, all to standard output.
#
# Settings:
#   CFG_LOG_TO_STDOUT   the reader then tells the streams apart by the lines of `announce`

source "${BASH_SOURCE%/*}/log_filter.sh"

filter_pids=()

# open_logs LOG_FOLDER SCRATCH_FOLDER: from here on, this process's own output goes to the provision log.
open_logs() {
  log_folder=$1 log_scratch=$2
  exec </dev/null
  if [ -n "$CFG_LOG_TO_STDOUT" ]; then
    exec > >(filter_output "$log_scratch" soft_line_ends 2>/dev/null)
    filter_pids+=($!)
  else
    exec >>"$log_folder/provision.log"
  fi
  exec 2>&1
}

# announce TEXT...: a line of the provision log.
announce() {
  echo "${CFG_LOG_TO_STDOUT:+[skyops] }$(date -u +%FT%TZ) $*"
}

# open_stage_output STREAM: opens descriptor 4, for a stage to write to.
open_stage_output() {
  if [ -n "$CFG_LOG_TO_STDOUT" ]; then
    exec 4>&1
  elif [ ${#masks[@]} = 0 ]; then
    exec 4>>"$log_folder/$1.log"
  else
    exec 4> >(filter_output "$log_scratch" >>"$log_folder/$1.log" 2>/dev/null)
    filter_pids+=($!)
  fi
}

# write_log STREAM TEXT
write_log() {
  if [ -n "$CFG_LOG_TO_STDOUT" ]; then
    printf '%s\n' "$2"
  else
    printf '%s\n' "$2" | filter_output "$log_scratch" >>"$log_folder/$1.log"
  fi
}

filters_have_ended() {
  local pid
  for pid in "${filter_pids[@]}"; do
    if kill -0 "$pid" 2>/dev/null; then return 1; fi
  done
}

# close_logs: waits until all output is in its log. A daemon that lives on keeps its filter open, so the wait is bounded.
close_logs() {
  local patience=10
  if [ -n "$CFG_RESIDENT" ]; then patience=1; fi
  exec >/dev/null 2>&1
  wait_until $patience filters_have_ended
}
