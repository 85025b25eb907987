#!/bin/sh
# make_arm_python.sh FOLDER: unpacks Debian's Python for Arm there, and writes FOLDER/python, which runs it under
# qemu with the packages in FOLDER/packages. apt gets a state of its own, so the system's stays as it is.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
folder=$(cd "$1" && pwd)
checkout=$(cd "$(dirname "$0")/../.." && pwd)

apt_for_arm() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null \
        -o Dir::State="$folder/apt" -o Dir::Cache="$folder/apt" "$@"
}
apt_for_arm update
apt_for_arm install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$folder"/apt/archives/*.deb; do
    dpkg --extract "$package" "$folder/root"
done
rm -r "$folder/apt"

# With this script as its argv[0], and so its sys.executable, the Pythons that it starts run under qemu too.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$folder/packages:$checkout/collator:$checkout/supervisor"
exec qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" -0 "$folder/python" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"
