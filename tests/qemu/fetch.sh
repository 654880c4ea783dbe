#!/usr/bin/env bash
# Unpacks Debian 12's kernel, BusyBox and kmod into .tools/guest for `pytest -m qemu`. It installs
# nothing, so this machine's boot set-up is not touched. Needs apt's lists, make and gcc.
set -euo pipefail
guest="$(cd "$(dirname "$0")/../.." && pwd)/.tools/guest"
[[ -f "$guest/vmlinuz" ]] && exit

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
release="$(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: linux-image-//p')"
series="$(cut -d. -f1,2 <<<"$release")"
apt-get download -qq -o APT::Sandbox::User="$(id -un)" busybox-static kmod "linux-image-$release" \
    "linux-headers-$release" "linux-headers-${release%-amd64}-common" "linux-kbuild-$series" \
    "linux-source-$series"

printf '%s\n' ./*.deb | xargs -P2 -I{} dpkg-deb -x {} root

# Debian builds VFIO without its no-IOMMU mode, so that one module is built again from its source.
tar -x -I 'xz -T0' -f "root/usr/src/linux-source-$series.tar.xz" --strip-components=2 \
    "linux-source-$series/drivers/vfio"
headers="$work/root/usr/src/linux-headers-$release"
sed -i "s,/usr/src/,$work/root/usr/src/,g" "$headers/Makefile"
printf 'obj-m := vfio.o\nvfio-y := vfio_main.o iova_bitmap.o container.o\n' >vfio/Kbuild
make -s -j2 -C "$headers" M="$work/vfio" KCFLAGS=-DCONFIG_VFIO_NOIOMMU=1 CONFIG_DEBUG_INFO_BTF_MODULES= modules

mkdir -p "$guest/modules"
find "root/lib/modules/$release" -name '*.ko' \( -path '*/drivers/vfio/*' -o -path '*/drivers/nvme/*' \
    -o -path '*/drivers/virtio/*' -o -path '*/drivers/md/*' -o -path '*/9p/*' -o -path '*/kernel/fs/*' \
    -o -path '*/kernel/lib/*' -o -path '*/kernel/crypto/*' -o -path '*/kernel/block/*' \
    -o -path '*/kernel/virt/*' \) -exec mv -t "$guest/modules" {} +
strip --strip-debug -o "$guest/modules/vfio.ko" vfio/vfio.ko
cp root/bin/busybox root/bin/kmod "$guest"
cp "root/boot/vmlinuz-$release" "$guest/vmlinuz"
