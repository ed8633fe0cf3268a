#!/bin/sh
# Makes sure that the tests have a Chromium, without root: sh get_browser.sh VENV
set -eu
venv=$(cd "$1" && pwd)
if command -v chromium >/dev/null || [ -x "$venv/bin/chromium" ]; then
    exit 0
fi
if ! grep -qs '^ID=debian' /etc/os-release; then
    exec "$venv/bin/playwright" install chromium
fi

echo "Unpacking Debian's Chromium into $venv/browser"
home=$venv/browser
mkdir -p "$home/lists/partial" "$home/archives/partial"
apt() {
    apt-get -qq -o Dir::Cache="$home" -o Dir::State::lists="$home/lists" -o Debug::NoLocking=1 "$@"
}
apt update
apt install -y --download-only --no-install-recommends chromium
for package in "$home"/archives/*.deb; do
    dpkg -x "$package" "$home"
done
rm -r "$home/lists" "$home/archives"
cat >"$venv/bin/chromium" <<'LAUNCHER'
#!/bin/sh
lib=$(dirname "$0")/../browser/usr/lib
system=$lib/$(uname -m)-linux-gnu
LD_LIBRARY_PATH=$system:$system/pulseaudio:$lib/chromium exec "$lib/chromium/chromium" "$@"
LAUNCHER
chmod +x "$venv/bin/chromium"
