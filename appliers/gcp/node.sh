# shellcheck shell=bash
# What the agent of a VM needs of GCP. `Cloud.node_settings` describes the functions whose names start with `cloud_`.
#
# Settings:
#   CFG_INSTANCES_URL   of the zone's instances
#   CFG_STORAGE_URL, CFG_RESULTS_BUCKET, CFG_RESULTS_PREFIX

# read_metadata PATH
read_metadata() {
  curl -fsS -m 3 --noproxy '*' -H 'Metadata-Flavor: Google' "http://169.254.169.254/computeMetadata/v1/instance/$1"
}

# authorized_request CURL_ARGUMENT...: the token goes by standard input, where no other process can see it.
authorized_request() {
  read_metadata service-accounts/default/token |
    sed -n 's/.*"access_token" *: *"\([^"]*\)".*/Authorization: Bearer \1/p' | curl -fsS -H @- -H Expect: "$@"
}

# object_name KEY: with every byte escaped for a URL.
object_name() {
  printf %s "$CFG_RESULTS_PREFIX/$1" | od -An -v -tx1 | tr -d '\n' | tr ' ' %
}

cloud_put() {
  authorized_request -m 35 --retry 3 --retry-max-time 15 -o /dev/null \
    -X POST -T "$2" -H 'Content-Type: application/octet-stream' \
    "$CFG_STORAGE_URL/upload/storage/v1/b/$CFG_RESULTS_BUCKET/o?uploadType=media&name=$(object_name "$1")"
}

cloud_has() {
  authorized_request -m 15 --retry 2 --retry-max-time 20 -o /dev/null \
    "$CFG_STORAGE_URL/storage/v1/b/$CFG_RESULTS_BUCKET/o/$(object_name "$1")" 2>/dev/null
}

# A write of labels can fail after it was accepted, so only a read counts as success.
cloud_tag_result() {
  local label="\"skyops-stamp\":\"$1\"" deadline=$((SECONDS + 30)) url instance
  for _ in {1..8}; do
    ((SECONDS < deadline)) || break
    if url=$CFG_INSTANCES_URL/$(read_metadata name) && instance=$(authorized_request -m 8 "$url" | tr -d ' \n'); then
      if [[ $instance == *"$label"* ]]; then return 0; fi
      set_result_label "$url" "$instance" "$label" || true
    fi
    sleep 1
  done
  return 1
}

# set_result_label URL INSTANCE_JSON LABEL: labels are written all together, so the others are sent again.
set_result_label() {
  local fingerprint others
  [[ $2 =~ \"labelFingerprint\":\"[^\"]*\" ]] || return
  fingerprint=${BASH_REMATCH[0]}
  others=$(sed -n 's/.*"labels":{\([^}]*\)}.*/\1/p' <<<"$2" | tr , '\n' | sed '/^"skyops-stamp"/d;/^$/d' | tr '\n' ,)
  authorized_request -m 8 -o /dev/null -H 'Content-Type: application/json' \
    -d "{$fingerprint,\"labels\":{$others$3}}" "$1/setLabels"
}

cloud_is_preempted() {
  [ "$(read_metadata preempted)" = TRUE ]
}

cloud_device_path() {
  echo "/dev/disk/by-id/google-${1##*/}"
}
