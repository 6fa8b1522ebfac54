package vfio

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

type runningKernel struct{}

func (runningKernel) write(path, value string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value + "\n")
	return errors.Join(err, file.Close())
}

func (runningKernel) loadModule(name string) error {
	if os.Geteuid() != 0 {
		return os.ErrPermission
	}
	if output, err := exec.Command(cmp.Or(thisMachine.text("/proc/sys/kernel/modprobe"), "modprobe"), name).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}

func (runningKernel) mayOpen(path string) error {
	return unix.Faccessat(unix.AT_FDCWD, path, unix.R_OK|unix.W_OK, unix.AT_EACCESS)
}

// networkUses leaves out the link-local address and route that every live interface has.
func (runningKernel) networkUses(netdev string) (uses []string, err error) {
	link, err := net.InterfaceByName(netdev)
	if err != nil {
		return nil, err
	}
	// Routes of every table count: hosts with several rails give each its own.
	routes, err := askKernel(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, unix.NLM_F_DUMP, make([]byte, unix.SizeofRtMsg))
	if err != nil {
		return nil, err
	}
	addresses, err := link.Addrs()
	for _, address := range addresses {
		if ip, ok := address.(*net.IPNet); ok && (ip.IP.To4() != nil || !ip.IP.IsLinkLocalUnicast()) {
			uses = append(uses, "the address "+address.String())
		}
	}
	for _, route := range routes {
		if name := routeThrough(route, link.Index); name == defaultRoute {
			uses = slices.Insert(uses, 0, name)
		} else if name != "" {
			uses = append(uses, name)
		}
	}
	return slices.Compact(uses), err
}

const defaultRoute = "the default route"

// routeThrough describes a route (an rtmsg and its attributes), if it leaves by an interface.
func routeThrough(route attributes, index int) string {
	const prefixLength, routeType = 1, 7
	if len(route) < unix.SizeofRtMsg || route[routeType] != unix.RTN_UNICAST {
		return ""
	}
	details := route.after(unix.SizeofRtMsg)
	through := details.number(unix.RTA_OIF) == index
	for hops := details.get(unix.RTA_MULTIPATH); len(hops) >= unix.SizeofRtNexthop; {
		through = through || int(hostOrder.Uint32(hops[4:])) == index
		hops = hops.after(max(int(hostOrder.Uint16(hops)), unix.SizeofRtNexthop))
	}
	destination, _ := netip.AddrFromSlice(details.get(unix.RTA_DST))
	switch {
	case !through || destination.Is6() && destination.IsLinkLocalUnicast() || destination.IsMulticast():
		return ""
	case route[prefixLength] == 0:
		return defaultRoute
	}
	return fmt.Sprintf("a route to %s/%d", destination, route[prefixLength])
}

// From include/uapi/rdma/rdma_netlink.h.
const (
	rdmaGetDevices    = 5<<10 | 1
	rdmaGetQueuePairs = 5<<10 | 10
	rdmaGetCMIDs      = 5<<10 | 11

	rdmaDeviceIndex = 1
	rdmaDeviceName  = 2
	rdmaQueuePairs  = 19
	rdmaPID         = 28
	rdmaModule      = 29
	rdmaCMIDs       = 30
)

// rdmaUsers returns the owners of queue pairs and of connection-manager ids. The
// latter reveal a storage target that is listening but has no client yet.
func (runningKernel) rdmaUsers(name string) (users []string, err error) {
	devices, err := askKernel(unix.NETLINK_RDMA, rdmaGetDevices, unix.NLM_F_DUMP, nil)
	i := slices.IndexFunc(devices, func(d attributes) bool { return d.text(rdmaDeviceName) == name })
	if i < 0 {
		return nil, cmp.Or[error](err, unix.ENODEV)
	}
	device := attributes{}.add(rdmaDeviceIndex, devices[i].get(rdmaDeviceIndex))
	for request, table := range map[uint16]uint16{rdmaGetQueuePairs: rdmaQueuePairs, rdmaGetCMIDs: rdmaCMIDs} {
		answers, err := askKernel(unix.NETLINK_RDMA, request, unix.NLM_F_DUMP, device)
		if err != nil {
			return nil, err
		}
		for _, answer := range answers {
			for _, entry := range answer.get(table).all() {
				switch module, pid := entry.text(rdmaModule), entry.number(rdmaPID); module {
				case "ib_core", "mlx5_ib", "ib_ipoib": // these have queue pairs on an idle device
				case "":
					users = append(users, Process{pid, thisMachine.text("/proc", strconv.Itoa(pid), "comm")}.String())
				default:
					users = append(users, "the kernel's "+module)
				}
			}
		}
	}
	slices.Sort(users)
	return slices.Compact(users), nil
}

// inSwitchdevMode asks devlink. In sysfs, a PF has a switch id in either mode.
func (runningKernel) inSwitchdevMode(a Address) (bool, error) {
	generic := func(family int, command byte, arguments attributes) (attributes, error) {
		answers, err := askKernel(unix.NETLINK_GENERIC, uint16(family), 0, append([]byte{command, 1, 0, 0}, arguments...))
		if len(answers) == 0 {
			return nil, err
		}
		return answers[0].after(unix.GENL_HDRLEN), err
	}
	answer, err := generic(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, attributes{}.add(unix.CTRL_ATTR_FAMILY_NAME, []byte(unix.DEVLINK_GENL_NAME+"\x00")))
	if err == nil {
		answer, err = generic(answer.number(unix.CTRL_ATTR_FAMILY_ID), unix.DEVLINK_CMD_ESWITCH_GET,
			attributes{}.add(unix.DEVLINK_ATTR_BUS_NAME, []byte("pci\x00")).add(unix.DEVLINK_ATTR_DEV_NAME, []byte(a+"\x00")))
	}
	// No devlink, no switch, or not the switch's manager. A user who may not ask cannot bind either.
	for _, none := range []error{unix.ENOENT, unix.ENODEV, unix.EOPNOTSUPP, unix.EPERM} {
		if errors.Is(err, none) {
			return false, nil
		}
	}
	return answer.number(unix.DEVLINK_ATTR_ESWITCH_MODE) == unix.DEVLINK_ESWITCH_MODE_SWITCHDEV, err
}
