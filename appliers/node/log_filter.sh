# shellcheck shell=bash
# Masks secrets in a stream of output, as it is written, and changes no other byte.
#
# bash itself is too slow for that and drops NUL bytes, and `sed` waits for whole lines, which a progress bar never
# writes. So the stream is cut into batches of whatever has arrived, and each batch goes through grep and sed. The end of
# a batch that may be the start of a secret is held back for the next.

MASK='***'
PIPE_BYTES=65536 # what a pipe holds, and so the most that one read can get
MOST_READS=32    # in one batch
# A container runtime shows a line only once it has ended. This ends a progress bar's line, and skyops takes it out
# again; see appliers/kubernetes/pod_logs.py. A terminal does not show it.
SOFT_LINE_END=$'\e_skyops\e\\\n'

masks=() # longest first, as one may hold another

# learn_secrets NAME=VALUE...: each line of a value is a mask, but for very short ones such as the braces of a JSON key.
learn_secrets() {
  local LC_ALL=C secret line lines by_length=() shortest
  for secret in "$@"; do
    lines=()
    while IFS=$' \t\r' read -r line; do
      if [ -n "$line" ]; then lines+=("$line"); fi
    done < <(printf '%s\n' "${secret#*=}")
    shortest=$((${#lines[@]} > 1 ? 4 : 1))
    for line in "${lines[@]}"; do
      if ((${#line} >= shortest)); then by_length[10000000 - ${#line}]+=$line$'\n'; fi
    done
  done
  while IFS= read -r line; do
    if [ -n "$line" ]; then masks+=("$line"); fi
  done < <(printf '%s' "${by_length[@]}")
}

print_masks() {
  printf '%s\n' "${masks[@]}"
}

print_sed_script() {
  print_masks | sed -e 's/[]\/$*.^[]/\\&/g' -e "s/.*/s\\/&\\/$MASK\\/g/"
}

# count_bytes_to_hold TEXT: sets $hold to how many bytes at the end of the text could still become part of a secret.
count_bytes_to_hold() {
  local text=$1 mask rest cut start around
  hold=0
  for mask in "${masks[@]}"; do
    rest=$text
    if ((${#rest} >= ${#mask})); then rest=${rest:${#rest}-${#mask}+1}; fi
    while ((${#rest} > hold)) && [[ $rest == *"${mask:0:1}"* ]]; do
      around=${rest%%"${mask:0:1}"*}
      rest=${rest:${#around}}
      if [[ $mask == "$rest"* ]] && ((${#rest} > hold)); then hold=${#rest}; fi
      rest=${rest:1}
    done
  done
  ((hold > 0)) || return 0
  # A whole secret can end with the start of another. It must not be cut in two, so it is held too.
  for mask in "${masks[@]}"; do
    cut=$((${#text} - hold))
    start=$((cut >= ${#mask} ? cut - ${#mask} + 1 : 0))
    around=${text:start:cut-start+${#mask}-1}
    if [[ $around == *"$mask"* ]]; then
      around=${around%%"$mask"*}
      hold=$((${#text} - start - ${#around}))
    fi
  done
}

# append_one_read FILE: waits for input, and takes what has arrived.
append_one_read() {
  dd bs=$PIPE_BYTES count=1 >>"$1" 2>/dev/null
}

# print_masked FILE BYTES: the first bytes of a file.
print_masked() {
  if [ ${#masks[@]} != 0 ] && grep -qFf <(print_masks) "$1"; then
    head -c "$2" "$1" | sed -f <(print_sed_script)
  else
    head -c "$2" "$1"
  fi
}

# filter_output SCRATCH_FOLDER [soft_line_ends]: copies standard input to standard output, until the input ends.
filter_output() {
  local batch held='' size reads busy last_line hold window
  export LC_ALL=C
  trap '' TERM INT USR1 USR2 # the last words of a job that is stopping must still get through
  window=$((2 * ${#masks[0]} + 1024))
  batch=$(mktemp "$1/batch.XXXXXX") || batch=/dev/null
  if [ -d /proc/self/fd ] && [ -f "$batch" ]; then # a batch has secrets in the clear, so it gets no name on the disk
    exec 6<"$batch"
    rm "$batch"
    batch=/proc/self/fd/6
  fi
  while :; do
    if ! append_one_read "$batch"; then # the disk is full. Input is still taken, so that the job is not held up
      : >"$batch"
      held=
      continue
    fi
    size=$(($(wc -c <"$batch")))
    if ((size <= ${#held})); then break; fi
    busy=$((size >= PIPE_BYTES / 2))
    if ((busy)); then
      for ((reads = 1; reads < MOST_READS; reads++)); do
        if ! { read -r -t 0 && append_one_read "$batch"; }; then break; fi
      done
      size=$(($(wc -c <"$batch")))
    fi
    # No mask has a newline or a NUL byte, so only what follows the last of those can be the start of one.
    last_line=$({ tail -c $window "$batch" && echo .; } | tr '\0' '\n' | tail -n 1)
    last_line=${last_line%.}
    count_bytes_to_hold "$last_line"
    if ((size > hold)); then print_masked "$batch" $((size - hold)); fi
    if [ -n "$2" ] && [[ $last_line == *$'\r'* ]]; then printf '%s' "$SOFT_LINE_END"; fi
    held=${last_line:${#last_line}-hold}
    : >"$batch" # apart from the next write, as ext4 flushes a file that is emptied and written in one go
    printf '%s' "$held" >>"$batch" || held=
    if ((!busy)); then sleep 0.05; fi # a slow stream then costs few processes
  done
  if [ -n "$held" ]; then print_masked "$batch" ${#held}; fi
  if [ -f "$batch" ] && [[ $batch != /proc/* ]]; then rm "$batch"; fi
  cat >/dev/null # if there was no room for a batch at all
}
