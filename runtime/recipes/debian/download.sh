# Fetches a new Debian system into FOLDER/root:  sh download.sh FOLDER [PACKAGE...]
# It needs an apt, and FOLDER/apt.conf. No package's code runs here.
set -eu
cd "$1"
shift
folder=$PWD
architecture=$(dpkg --print-architecture)
umask 022

# With no record of installed packages, apt fetches everything that a new system needs.
: >status
apt_get() {
  apt-get -c "$folder/apt.conf" --quiet --quiet \
    -o "Dir::State::status=$folder/status" \
    -o "Dir::State::extended_states=$folder/extended_states" \
    -o Dir::Etc::Preferences=/dev/null -o Dir::Etc::PreferencesParts=/dev/null \
    -o "APT::Architectures=$architecture" -o APT::Default-Release= \
    -o APT::Install-Recommends=false -o APT::Install-Suggests=false \
    -o APT::Get::AllowUnauthenticated=false -o Acquire::AllowInsecureRepositories=false \
    -o APT::Sandbox::User=root -o Debug::NoLocking=true "$@"
}

# usr-is-merged spares Debian 12 a conversion that needs all of Perl.
fetch() {
  apt_get install --yes --download-only '?essential' apt '?exact-name(usr-is-merged)' "$@"
}

apt_get update --error-on=any
fetch --simulate "$@" >/dev/null # A wrong name is reported before anything is downloaded.
mkdir -p root/packages/base root/packages/added
fetch
ln cache/archives/*.deb root/packages/base
fetch "$@"
for package in cache/archives/*.deb; do
  [ -e "root/packages/base/${package##*/}" ] || ln "$package" root/packages/added
done

# dpkg needs itself and a shell in place before it can install anything.
merged="bin sbin lib"
[ "$architecture" != amd64 ] || merged="$merged lib64"
for name in $merged; do
  mkdir -p "root/usr/$name"
  ln -s "usr/$name" "root/$name"
done
for package in root/packages/base/*.deb; do
  dpkg-deb --fsys-tarfile "$package" >files.tar
  tar --extract --file files.tar --directory root --keep-directory-symlink --no-same-owner
done
