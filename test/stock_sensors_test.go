//go:build linux

package test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/test/rig"
)

// TestStockSensors has Linux and then hcactl read one emulated card's sensors and settings, and compares them.
func TestStockSensors(t *testing.T) {
	rig.Build(t, "cmd/hcactl")
	lan := rig.NewLAN(t)
	guest := bootStock(t, rig.Config{Cards: []string{lan.Device("cx6dx"), lan.Device("cx4lx")}}, "mlx5_core mlx5_ib")
	guest.Run(t, "ip link set eth1 up")
	guest.Until(t, "grep -q up /sys/class/net/eth1/operstate")
	guest.Run(t, "ethtool -A eth0 rx off tx on; ethtool -A eth1 rx on tx off")
	var linux [2]string
	for i := range linux {
		output := guest.Run(t, fmt.Sprintf(`ethtool eth%d; ethtool -a eth%[1]d; ethtool -m eth%[1]d
			cd /sys/class/net/eth%[1]d/device; grep -sH . hwmon/*/temp* || true; grep -H . infiniband/*/ports/1/hw_counters/*`, i))
		linux[i] = strings.Join(strings.Fields(output), " ")
	}
	rig.Contains(t, linux[0], "rp_cnp_handled:0", "rx_icrc_encapsulated:0", "roce_slow_restart:0")
	unbindStock(t, guest, "Disabling rxhash", "invalid device_frequency_khz", "Self loop back prevention")

	onOff := map[bool]string{false: "off", true: "on"}
	for i := range linux {
		guest.BindVFIO(t, rig.CardAddress(i))
		var info struct {
			Speed        hca.Speed
			Temperatures []hca.Temperature
			Module       hca.Module
			FlowControl  struct{ Pause hca.Pause } `json:"flow_control"`
		}
		if err := json.Unmarshal([]byte(guest.Run(t, "hcactl info --json --device "+rig.CardAddress(i))), &info); err != nil {
			t.Fatal(err)
		}
		t.Logf("%+v", info)
		pause := info.FlowControl.Pause
		rig.Contains(t, linux[i], fmt.Sprintf("Speed: %dMb/s", info.Speed.Mbps), "("+info.Module.Type+")",
			"Vendor name : "+info.Module.Vendor+" ", "Vendor PN : "+info.Module.PartNumber+" ", "Vendor SN : "+info.Module.SerialNumber+" ",
			"RX: "+onOff[pause.Receive]+" TX: "+onOff[pause.Transmit])
		if pause != (hca.Pause{Receive: i == 1, Transmit: i == 0}) || len(info.Temperatures) != strings.Count(linux[i], "_input:") {
			t.Errorf("hcactl reads %+v, and Linux %s", info, linux[i])
		}
		for n, sensor := range info.Temperatures {
			rig.Contains(t, linux[i], fmt.Sprintf("temp%d_input:%.0f ", n+1, sensor.Celsius*1000), fmt.Sprintf("temp%d_crit:%.0f ", n+1, sensor.Critical*1000))
		}
	}
}
