# shellcheck shell=bash
# Puts a run's files where they belong. files.py decides what is sent, and what is removed.
#
# Settings:
#   CFG_SCRATCH_FOLDERS     to be made
#   CFG_DESTINATIONS        where each bundle goes. The first is 0.tar in the inbox, and so on
#   CFG_OUTDATED_FILES      on a cluster: files that skyops sent earlier, and that have changed or gone since
#   CFG_OUTDATED_FOLDERS    the folders that only those files needed, deepest first
#   CFG_MANIFEST            on a cluster: where the node keeps its list of the files that were sent

has_files_to_deliver() {
  [ ${#CFG_SCRATCH_FOLDERS[@]} != 0 ] || [ ${#CFG_DESTINATIONS[@]} != 0 ] || [ -n "$CFG_MANIFEST" ]
}

# deliver_files INBOX
deliver_files() {
  local inbox=$1 path index
  for path in "${CFG_SCRATCH_FOLDERS[@]}"; do
    mkdir -p "$path" || return
  done
  store_manifest "$inbox/manifest.before" || return
  remove_outdated
  for index in "${!CFG_DESTINATIONS[@]}"; do
    unpack_bundle "$inbox/$index.tar" "${CFG_DESTINATIONS[index]}" || return
  done
  store_manifest "$inbox/manifest.after"
}

store_manifest() {
  if [ -n "$CFG_MANIFEST" ]; then
    mkdir -p "${CFG_MANIFEST%/*}" && mv -f "$1" "$CFG_MANIFEST.new" && mv -f "$CFG_MANIFEST.new" "$CFG_MANIFEST"
  fi
}

# A folder that has files of the user's own is not empty, and stays.
remove_outdated() {
  local first per_call=200
  for ((first = 0; first < ${#CFG_OUTDATED_FILES[@]}; first += per_call)); do
    rm -f "${CFG_OUTDATED_FILES[@]:first:per_call}"
  done
  for ((first = 0; first < ${#CFG_OUTDATED_FOLDERS[@]}; first += per_call)); do
    rmdir "${CFG_OUTDATED_FOLDERS[@]:first:per_call}" 2>/dev/null
  done
}

# unpack_bundle BUNDLE DESTINATION: a folder is merged into what is there, and a single file replaces it.
unpack_bundle() {
  local bundle=$1 destination=$2 content=$1.unpacked/content
  mkdir "$bundle.unpacked" && (cd "$bundle.unpacked" && tar -xmf -) <"$bundle" || return
  if [ -d "$content" ]; then
    mkdir -p "$destination" && cp -RPpf "$content/." "$destination/" || return
  else
    mkdir -p "${destination%/*}/" && mv -f "$content" "$destination" || return
  fi
  rm -rf "$bundle" "$bundle.unpacked"
}
