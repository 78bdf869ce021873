# Installs what download.sh fetched, and writes the system to standard output as a tar.
# It runs inside that system, confined and with no network.
set -eu
export DEBIAN_FRONTEND=noninteractive
exec 3>&1 >&2

cat >/etc/dpkg/dpkg.cfg.d/sandbox <<'END'
force-unsafe-io
path-exclude=/usr/share/doc/*
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
path-include=/usr/share/doc/*/copyright
# update-alternatives needs these folders for its links to manual pages.
path-include=/usr/share/man/man[0-9]
END
rm -rf /usr/share/doc/* /usr/share/info/* /usr/share/locale/* /usr/share/man/*

# This tells packages not to start their services.
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

dpkg --install --force-depends /packages/base/*.deb 3>&-
set -- /packages/added/*.deb
if [ -e "$1" ]; then
  apt-get install --yes --quiet --no-install-recommends --allow-downgrades \
    -o APT::Sandbox::User=root -o Dpkg::Use-Pty=false "$@" 3>&-
fi

rm -rf /packages /usr/sbin/policy-rc.d /var/cache/apt/*.bin /var/log/apt/* /var/log/dpkg.log
tar --create --directory / --anchored --exclude './dev/*' --exclude './proc/*' . >&3
