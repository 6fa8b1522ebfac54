package eth

import "github.com/mlx5/mlx5/internal/prm"

// NeedLinkHeader has senders work as on a ConnectX-4 with later firmware than the emulator's, which cannot trust the DSCP.
func (i *Interface) NeedLinkHeader() {
	i.inline, i.inlineFromVport, i.features = prm.InlineModeL2, true, i.features&^MultiPacket
}
