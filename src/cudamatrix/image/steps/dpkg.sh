#!/bin/sh
# Install /build/deb/*.deb with dpkg, and put what that changed under /out, with the date $1.
# On the unpacked seed, where dpkg has no database yet, that is the whole system.
set -eu
export DEBIAN_FRONTEND=noninteractive SOURCE_DATE_EPOCH=946684800 LC_ALL=C
umask 022
dpkg="dpkg --force-unsafe-io --force-confnew"

# Print each path after what changes with it. That is not the ctime or a folder's mtime: whether a chmod to the same mode
# moves those depends on the storage driver.
# Logs, backups, caches and the machine's id differ from run to run, and dash's sh.distrib from one storage driver to
# another. The engine mounts files of its own in /etc.
list_paths() {
    find / -xdev -mindepth 1 \( -path /build -o -path /out -o -path /dev -o -path /proc -o -path /sys \
        -o -path '/tmp/*' -o -path '/run/.containerenv' -o -path /.dockerenv -o -path /usr/bin/sh.distrib \
        -o -path /etc/hostname -o -path /etc/hosts -o -path /etc/resolv.conf -o -path /etc/mtab -o -path /etc/machine-id \
        -o -path '/var/log/*.log' -o -path '/var/*-old' -o -path '/etc/*-' \
        -o -path /var/cache/ldconfig/aux-cache -o -path '/var/cache/fontconfig/*' \) -prune \
        -o -type d -printf '%M,%U,%G %p\0' -o -printf '%M,%U,%G,%s,%T@ %p\0' | sort -z
}

with_parents() {
    sed -zn ':again; p; s#/[^/]*$##; /./ b again' | sort -zu
}

if [ ! -e /var/lib/dpkg/status ]; then
    mkdir -p /out/dev /out/proc /out/sys
    touch /build/before
    # Licences stay. Without apt's example, the image would have no address for its mirror.
    cat >/etc/dpkg/dpkg.cfg.d/cudamatrix <<END
path-exclude /usr/share/doc/*
path-include /usr/share/doc/*/copyright
path-include /usr/share/doc/apt/examples/*sources*
path-exclude /usr/share/info/*
path-exclude /usr/share/lintian/*
path-exclude /usr/share/locale/*/*
path-exclude /usr/share/man/*/*
END
    touch /var/lib/dpkg/status
    ln -s mawk /usr/bin/awk
    $dpkg --force-depends --install /build/deb/base-passwd_*.deb /build/deb/base-files_*.deb
    $dpkg --force-depends --unpack /build/deb/*.deb
    $dpkg --force-depends --configure libc6 debconf
    rm /usr/bin/awk
    $dpkg --force-depends --configure mawk
    examples=/usr/share/doc/apt/examples
    if [ -e $examples/debian.sources ]; then
        sed '/^#/d; s/^Types: .*/Types: deb/; s/^Components: .*/Components: main/' $examples/debian.sources \
            >/etc/apt/sources.list.d/debian.sources
    else
        sed -n '/^deb /s/ main .*/ main/p' $examples/sources.list >/etc/apt/sources.list
    fi
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod 755 /usr/sbin/policy-rc.d
    ln -s /opt/cuda /usr/local/cuda
else
    mkdir /out
    list_paths >/build/before
    $dpkg --force-depends --unpack /build/deb/*.deb
fi
$dpkg --configure --pending
test -z "$(dpkg --audit)"
# D-Bus needs an id, and has drawn a random one.
[ ! -f /var/lib/dbus/machine-id ] || printf '%032d\n' 1 >/var/lib/dbus/machine-id

list_paths | comm -z -13 /build/before - | cut -z -d ' ' -f 2- | with_parents >/build/list
tar -c --null --no-recursion --hard-dereference -T /build/list 2>/dev/null | tar -xp -C /out
find /out -exec touch -h -d "@$1" {} +
