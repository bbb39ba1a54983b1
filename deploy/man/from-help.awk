# Turns one --help into sections of a man page, or with -v subcommand=1 into one subsection.

function roff(text) {
  gsub(/\\/, "\\\\e", text)
  gsub(/-/, "\\-", text)
  return text ~ /^[.']/ ? "\\&" text : text
}

/^Usage: / {
  usage = roff(substr($0, 8))
  if (subcommand)
    print ".SS \"" usage "\""
  else
    print ".SH SYNOPSIS\n.B " usage "\n.SH DESCRIPTION"
  printf "%s", description
  next
}
usage == "" { description = description roff($0) "\n"; next }

/^Subcommands:$/ { exit }
/^Options:$/ && !subcommand { print ".SH OPTIONS" }
/^(Options|Positionals):$/ || /^$/ || (subcommand && /^  -h,--help /) { next }

# An entry is a term, two spaces or more, and its text. After a long term, the text has its own line.
/^  [^ ]/ {
  term = substr($0, 3)
  $0 = ""
  if (match(term, /  +/)) {
    $0 = substr(term, RSTART + RLENGTH)
    term = substr(term, 1, RSTART - 1)
  }
  sub(/,--/, ", --", term)
  print ".TP\n.B " roff(term)
}
{
  sub(/^ +/, "")
  if ($0 != "") print roff($0)
}
