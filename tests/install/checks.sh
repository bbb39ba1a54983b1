# shellcheck shell=bash
# Assertions for the installation tests. The first one that fails ends the script.

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

step() { printf '%4d s  %s\n' "$SECONDS" "$*"; }

# holds COMMAND...: it succeeds. Its output is shown only if not.
holds() { says '' "$@"; }

# says PATTERN COMMAND...: it succeeds, and a line of its output matches.
says() {
  local output
  output=$("${@:2}" 2>&1) || fail "${*:2} exited with $?:"$'\n'"$output"
  grep -Eq -- "$1" <<<"$output" || fail "${*:2} did not say '$1':"$'\n'"$output"
}

# never_says PATTERN COMMAND...: it succeeds, and no line of its output matches.
never_says() {
  local output
  output=$("${@:2}" 2>&1) || fail "${*:2} exited with $?:"$'\n'"$output"
  if grep -E -- "$1" <<<"$output"; then fail "${*:2} said '$1'"; fi
}

# refuses PATTERN COMMAND...: it fails, and a line of its output matches.
refuses() {
  local output
  if output=$("${@:2}" 2>&1); then fail "${*:2} succeeded:"$'\n'"$output"; fi
  grep -Eq -- "$1" <<<"$output" || fail "${*:2} did not say '$1':"$'\n'"$output"
}

# within SECONDS ASSERTION...: it comes true in time.
within() {
  local deadline=$((SECONDS + $1))
  until ("${@:2}") >/dev/null 2>&1 || [ $SECONDS -ge $deadline ]; do sleep 0.2; done
  "${@:2}"
}
