package shmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// openPort opens the device that falls to a local rank.
func openPort(ctx context.Context, list string, localRank int) (*port.Port, error) {
	names := splitDevices(cmp.Or(list, os.Getenv(vfio.DeviceVariable)))
	name, err := pickDevice(names, localRank)
	if err != nil {
		return nil, err
	}
	p, err := port.Open(ctx, name)
	if ready, several := errors.AsType[*vfio.AmbiguousError](err); several {
		names = nil
		for _, address := range ready.Candidates {
			names = append(names, string(address)+","+name)
		}
		return openPort(ctx, strings.Join(names, ","), localRank)
	}
	if errors.As(err, new(*vfio.BusyError)) {
		err = fmt.Errorf("%w; each PE on a host needs a function of its own, so list several in %s", err, vfio.DeviceVariable)
	}
	return p, err
}

// splitDevices cuts a list before each part that is not a setting. Settings that come first go to every device.
func splitDevices(list string) (names []string) {
	var shared string
	for part := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || r == '\n' }) {
		switch isSetting := strings.Contains(part, "="); {
		case strings.TrimSpace(part) == "":
		case !isSetting:
			names = append(names, part+shared)
		case len(names) == 0:
			shared += "," + part
		default:
			names[len(names)-1] += "," + part
		}
	}
	if len(names) == 0 {
		return []string{shared}
	}
	return names
}

func pickDevice(names []string, localRank int) (string, error) {
	switch {
	case len(names) == 1:
		return names[0], nil
	case localRank >= len(names):
		return "", fmt.Errorf("this host has at least %d PEs but %d devices, and each PE needs its own", localRank+1, len(names))
	}
	return names[localRank], nil
}
