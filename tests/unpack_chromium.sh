#!/usr/bin/env bash
# Unpacks Debian's headless Chromium, and the libraries that this machine lacks, into a folder. It needs no root.
set -euo pipefail

missing() {
  echo "The browser tests need Chromium or Chrome on the PATH. Only on Debian can they fetch it themselves." >&2
  exit 1
}

command -v apt-get >/dev/null || missing
mkdir -p "$1"/{bin,apt/lists/partial,apt/archives/partial}
cd "$1"
apt=(apt-get -qq -o Dir::State::Lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt" -o Debug::NoLocking=true)
apt+=(-o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
"${apt[@]}" install --download-only --reinstall --no-install-recommends chromium-headless-shell chromium-common || missing
for package in apt/archives/*.deb; do
  dpkg-deb --extract "$package" .
done
rm -r apt

cat >bin/chromium <<'END'
#!/bin/sh
root=$(dirname "$0")/..
libraries=$(find "$root" -name '*.so*' -printf '%h:\n' | sort -u | tr -d '\n')
LD_LIBRARY_PATH=${libraries%:} exec "$root/usr/lib/chromium/chromium-headless-shell" "$@"
END
chmod +x bin/chromium
