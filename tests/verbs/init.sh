#!/busybox sh
# The guest's first process. If it fails, the kernel panics and QEMU exits.
set -e
/busybox mkdir -p /bin /host
/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/dev/shm TMPDIR=/dev/shm

for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm
mount -t tmpfs tmpfs /host/dev/shm

# Two devices at the ends of one cable. Soft-RoCE works only in the first network namespace, where
# both addresses are local, so rules that come before the local table send packets down the cable.
chroot /host /bin/sh -e <<'END'
echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
echo 1 > /proc/sys/net/ipv4/conf/all/accept_local
ip link set lo up
ip link add roce0 mtu 9000 type veth peer name roce1 mtu 9000
ip rule add preference 100 lookup local
ip rule delete preference 0
for end in 0 1; do
  own=192.0.2.$((1 + end)) other=192.0.2.$((2 - end))
  ip address add $own/24 dev roce$end
  ip link set roce$end up
  ip route add $other dev roce$end table 1$end
  ip rule add preference 1$end iif lo from $own to $other lookup 1$end
  rdma link add rxe$end type rxe netdev roce$end
done
END

ulimit -l unlimited
chroot /host /bin/sh -c "$(cat /command)"
poweroff -f
