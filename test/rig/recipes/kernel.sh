# Unpacks Debian's 6.12 kernel into the current folder, and makes an initramfs that
# mounts the host's folders over 9p and hands over to the init script in one of them.
[ "$(id -u)" != 0 ] || apt-get -qq update || true # an unrelated source may be down
package=$(apt-cache depends linux-image-6.12-amd64 | awk '/Depends: linux-image/ && !found++ {print $2}')
version=${package#linux-image-}
apt-get -qq -o Acquire::Retries=3 -o "APT::Sandbox::User=$(id -un)" download "${package:?apt knows no linux-image-6.12-amd64}"
dpkg -x ./*.deb .
rm ./*.deb
mv "boot/vmlinuz-$version" vmlinuz
echo "$version" >version

files_of() {
	/sbin/modprobe -C /dev/null -d "$PWD" -S "$version" -a --show-depends "$@" | awk '$1 == "insmod" && !seen[$2]++ {print $2}'
}
# A guest can load any module, but xz is slow on its emulated CPU.
/sbin/depmod -b . "$version"
files_of 9p 9pnet_virtio virtio_net mlx5_ib rdma_ucm ib_umad rdma_rxe crc32_generic vfio_pci vfio_iommu_type1 8021q | xargs xz -d
/sbin/depmod -b . "$version"

mkdir -p root/bin root/share
cp /bin/busybox root/bin/
{
	echo '#!/bin/busybox sh'
	for module in $(files_of 9pnet_virtio 9p); do
		cp "$module" root/
		echo "busybox insmod /${module##*/}"
	done
	echo 'busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=262144 share /share'
	echo 'exec busybox sh /share/init'
} >root/init
chmod +x root/init
(cd root && find . | cpio --quiet -o -H newc -R 0:0) >initramfs
rm -r root
