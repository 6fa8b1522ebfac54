package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
)

// maxCapture is the largest file whose frames are sent. They are all held in memory.
const maxCapture = 1 << 30

var errCutShort = errors.New("it is cut short")

func loadCapture(path string, stdin io.Reader) ([][]byte, error) {
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		stdin = file
	}
	var data bytes.Buffer
	_, err := io.CopyN(&data, stdin, 4)
	if err == nil && (isPcapng(data.Bytes()) || isPcap(data.Bytes())) { // anything else is refused unread
		_, err = io.CopyN(&data, stdin, maxCapture)
		if err == nil {
			return nil, fmt.Errorf("%s is larger than 1 GiB: cut it with editcap", path)
		}
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	frames, err := parseCapture(data.Bytes())
	if err != nil {
		return nil, fmt.Errorf("cannot send %s: %w", path, err)
	}
	return frames, nil
}

func isPcapng(data []byte) bool { return bytes.HasPrefix(data, []byte("\n\r\r\n")) }
func isPcap(data []byte) bool {
	return len(data) >= 4 && (string(data[:2]) == "\xa1\xb2" || string(data[2:4]) == "\xb2\xa1")
}

type captureReader interface {
	gopacket.PacketDataSource
	LinkType() layers.LinkType
}

func openCapture(data []byte) (captureReader, error) {
	switch {
	case isPcapng(data):
		if err := checkBlocks(data); err != nil {
			return nil, err
		}
		return pcapgo.NewNgReader(bytes.NewReader(data), pcapgo.NgReaderOptions{ErrorOnMismatchingLinkType: true})
	case isPcap(data):
		r, err := pcapgo.NewReader(bytes.NewReader(data))
		if err == nil {
			r.SetSnaplen(uint32(len(data))) // which bounds what a record can make it allocate
		}
		return r, err
	}
	return nil, errors.New("it is neither a pcap nor a pcapng file")
}

func parseCapture(data []byte) (frames [][]byte, err error) {
	defer func() {
		if recover() != nil { // pcapgo trusts the lengths of options
			frames, err = nil, errors.New("it is malformed")
		}
	}()
	r, err := openCapture(data)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, errCutShort
	} else if err != nil {
		return nil, err
	}
	if r.LinkType() != layers.LinkTypeEthernet {
		return nil, fmt.Errorf("its link type is %d, not Ethernet", r.LinkType())
	}
	for {
		frame, info, err := r.ReadPacketData()
		switch ended := errors.Is(err, io.EOF); {
		case ended && info.CaptureLength == 0 && len(frames) == 0:
			return nil, errors.New("it has no frames")
		case ended && info.CaptureLength == 0:
			return frames, nil
		case ended || errors.Is(err, io.ErrUnexpectedEOF):
			err = errCutShort
		case err == nil && info.CaptureLength < info.Length:
			err = fmt.Errorf("only %d of its %d bytes were captured", info.CaptureLength, info.Length)
		}
		if err != nil {
			return nil, fmt.Errorf("frame %d: %w", len(frames)+1, err)
		}
		frames = append(frames, frame)
	}
}

// checkBlocks walks the lengths in a pcapng file (draft-ietf-opsawg-pcapng, sections 3.1 and 4), since
// pcapgo takes a file that is cut short for a whole one, and allocates whatever a block claims.
func checkBlocks(data []byte) error {
	const frame, oldPacket, simplePacket, enhancedPacket = 12, 2, 3, 6
	var order binary.ByteOrder = binary.LittleEndian
	for rest := data; len(rest) > 0; {
		if len(rest) < frame {
			return errCutShort
		}
		if isPcapng(rest) {
			if order = binary.LittleEndian; rest[8] == 0x1a {
				order = binary.BigEndian
			}
		}
		length := uint64(order.Uint32(rest[4:]))
		if length > uint64(len(rest)) {
			return errCutShort
		}
		sound := length >= frame && length == uint64(order.Uint32(rest[length-4:]))
		switch order.Uint32(rest) {
		case oldPacket, enhancedPacket:
			sound = sound && length >= 32 && uint64(order.Uint32(rest[20:])) <= length-32
		case simplePacket:
			sound = sound && length >= 16 && uint64(order.Uint32(rest[8:])) <= length-16
		}
		if !sound {
			return fmt.Errorf("the block at byte %d is malformed", len(data)-len(rest))
		}
		rest = rest[length:]
	}
	return nil
}
