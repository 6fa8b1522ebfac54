package main

import (
	"fmt"
	"io"
	"net/netip"

	"github.com/mlx5/mlx5/pkg/qp"
)

// A record is ibv_rc_pingpong's: LID, queue pair number, first PSN and GID.
// Between two programs of our own, qp.Endpoint's text form would do.
const recordFormat, recordSize = "%04x:%06x:%06x:%x\x00", 52

const confirmation = "done\x00"

// introduce exchanges endpoints. The server connects before it answers, so that
// it is ready for the client's first message.
func introduce(conn io.ReadWriter, client bool, own qp.Endpoint, connect func(peer qp.Endpoint) error) error {
	var gid [16]byte
	if own.LID == 0 { // on InfiniBand, ibv_rc_pingpong expects a GID only if it was given -g
		gid = own.IP.As16()
	}
	write := func() error {
		_, err := fmt.Fprintf(conn, recordFormat, own.LID, own.QPN, own.PSN, gid)
		return err
	}
	if client {
		if err := write(); err != nil {
			return err
		}
	}
	peer, err := readRecord(conn)
	if err == nil {
		err = connect(peer)
	}
	if err == nil && client {
		_, err = io.WriteString(conn, confirmation)
	} else if err == nil {
		if err = write(); err == nil {
			_, err = io.ReadFull(conn, make([]byte, len(confirmation)))
		}
	}
	return err
}

func readRecord(r io.Reader) (peer qp.Endpoint, err error) {
	record := make([]byte, recordSize)
	if _, err := io.ReadFull(r, record); err != nil {
		return peer, fmt.Errorf("reading the peer's address: %w", err)
	}
	var gid []byte
	if _, err := fmt.Sscanf(string(record), recordFormat, &peer.LID, &peer.QPN, &peer.PSN, &gid); err != nil || len(gid) != 16 {
		return peer, fmt.Errorf("the peer is no pingpong: it sent %q", record)
	}
	if ip := netip.AddrFrom16([16]byte(gid)).Unmap(); !ip.IsUnspecified() {
		peer.IP = ip
	}
	return peer, nil
}
