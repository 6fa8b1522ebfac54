// Package rig boots Debian's kernel in QEMU, with no KVM and no privilege, and runs
// shell scripts in such guests and on the host. A case is a Go test in the parent folder:
//
//	func TestExample(t *testing.T) { // test/run example
//		rig.Need(t, "ibverbs-utils", "ibverbs-providers")
//		guest := rig.Boot(t, rig.Config{IOMMU: true, Cards: []string{"emu:cx6dx"}})
//		guest.Run(t, "modprobe mlx5_ib")
//		rig.Contains(t, guest.Run(t, "ibv_devinfo"), "mlx5_0")
//
//		server := guest.Start(t, "ibv_rc_pingpong -g 0")
//		guest.AwaitPort(t, 18515)
//		guest.Run(t, "ibv_rc_pingpong -g 0 127.0.0.1")
//		server.Wait(t)
//	}
//
// A guest sees the host's /usr, so it can run whatever [Need] installed, and it sees
// what [Build] made under the same path as the host. It loads no module by itself.
// It has an ordinary account called "user".
//
// Everything started here ends with the test that started it, and has a time limit.
// A test that fails prints its commands, their output and the guest's kernel log.
// With RIG_VERBOSE=1, commands and output are printed as they happen.
//
// The host must be Debian 12 on amd64.
package rig
