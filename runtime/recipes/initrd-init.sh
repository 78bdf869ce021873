#!/busybox sh
# A distribution's kernel has the virtio drivers as modules. Load them, then start the real root.
set -e
for module in /*.ko; do /busybox insmod "$module"; done
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 -o ro /dev/vda /root
/busybox mount -o move /dev /root/dev
exec /busybox switch_root /root /sbin/sandbox-init "$@"
