# The guest's first process. The rig puts $bin and $dir above this line.
/bin/busybox --install -s /bin
rm -f /bin/ip /bin/lspci /bin/timeout /bin/setpriv # Debian's own can do more
mkdir -p /proc /sys /dev /sbin /etc /run /var/run /var/log /var/cache /tmp /root /lib
chmod 755 / /root # the cache, and so $bin, may be under the second
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr

read_only() {
	mkdir -p "$2"
	mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=262144 "$1" "$2"
}
read_only usr /usr
read_only modules /lib/modules
read_only bin "$bin"
mkdir -p "$dir"
mount -o bind /share "$dir"
ln -s /bin/busybox /sbin/modprobe
ln -s /usr/lib64 /lib64
ln -s /usr/lib/x86_64-linux-gnu /lib/
ln -sf /usr/bin/bash /usr/bin/dash /bin/

mkdir /etc/libibverbs.d
for driver in mlx5 rxe; do echo "driver $driver" >/etc/libibverbs.d/$driver.driver; done
printf 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/tmp:/bin/sh\n' >/etc/passwd
printf 'root:x:0:\nuser:x:1000:\n' >/etc/group
echo '127.0.0.1 localhost guest' >/etc/hosts
hostname guest
ifconfig lo up
ulimit -l unlimited
export PATH="/bin:/usr/bin:/usr/sbin:$bin" HOME=/root # ours last: some share a stock tool's name
cd "$dir"
guestagent
poweroff -f
