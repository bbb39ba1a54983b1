# shellcheck shell=bash
# Steps for the scripts that tools/test-service runs inside its throwaway Debian root.

# shellcheck source=tests/install/checks.sh
source /test/checks.sh
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive
config=/etc/kvtier/kvtier.toml

# as USER COMMAND...: with the user's groups, no environment, and an ordinary lock limit. Like exec,
# so that $! is the command's.
as() {
  exec env -i prlimit --memlock=$((8 << 20)) \
    setpriv --reuid "$1" --regid "$1" --init-groups -- "${@:2}"
}

add_users() {
  useradd --user-group --groups kvtier member
  useradd --user-group outsider
}

member_restores() { says "restored $1 of 4 segments" as member /test/kvtier-example; }

only_the_group_is_served() {
  member_restores 0
  member_restores 4
  says 'restored 0 of 4 segments, published 0' as outsider /test/kvtier-example
  says '[Pp]ermission denied.*usermod -aG kvtier' as outsider /test/kvtier-example
  refuses '[Pp]ermission denied.*(sudo|root)' as member /usr/bin/kvtier status
  refuses 'Permission denied' as member /usr/bin/ls /var/cache/kvtier
}

upgrade_keeps_an_edited_configuration() {
  echo '# The operator was here.' >>$config
  holds dpkg --install /test/upgrade.deb
  says '\+upgrade$' dpkg-query --show kvtier
  says 'The operator was here' cat $config
}

remove_keeps_and_purge_removes() {
  holds dpkg --remove kvtier
  holds test ! -e /usr/bin/kvtierd
  holds ls $config /var/cache/kvtier/kvtier.data
  holds dpkg --purge kvtier
  never_says kvtier find /etc /var/cache /run -name '*kvtier*' ! -path '/run/systemd/*'
}
