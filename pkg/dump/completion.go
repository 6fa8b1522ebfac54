package dump

import (
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

const completionSize = 64

// Completion is a card's report of a request that failed.
type Completion struct {
	Syndrome             uint8  `json:"syndrome"`
	VendorSyndrome       uint8  `json:"vendor_syndrome"`
	HardwareSyndrome     uint8  `json:"hw_syndrome"`
	HardwareSyndromeType uint8  `json:"hw_syndrome_type"`
	Queue                uint32 `json:"qpn"`
	Counter              uint16 `json:"wqe_counter"` // the request's index in its ring
	Operation            string `json:"operation"`
	Meaning              string `json:"meaning"`
}

// Completions explains each error completion in the input, as bare hexadecimal or as Linux, libmlx5 or DPDK print them.
func Completions(r io.Reader) ([]Completion, error) {
	blocks, err := readBlocks(r)
	if err != nil {
		return nil, err
	}
	var all []Completion
	for _, b := range blocks {
		if strings.Contains(b.heading, "wqe dump") { // Linux's Ethernet driver adds the request
			continue
		}
		found, err := completionsIn(b)
		if err != nil {
			return nil, err
		}
		all = append(all, found...)
	}
	if all == nil {
		return nil, problem(blocks[0].line, "this is the dump of a request; its completion is the dump before it in the log")
	}
	return all, nil
}

func completionsIn(b *block) (found []Completion, err error) {
	if size := len(b.bytes); size < completionSize {
		return nil, problem(b.line, "the dump is too short: it has %d bytes, and a completion has %d", size, completionSize)
	} else if size%completionSize != 0 {
		return nil, problem(b.line, "the dump has %d bytes, which is no whole number of completions of %d", size, completionSize)
	}
	for raw := range slices.Chunk(b.bytes, completionSize) {
		e, err := cq.DecodeError(raw)
		if wrong, ok := errors.AsType[*hca.FormatError](err); ok {
			at := len(found) * completionSize
			return nil, problem(b.line, "bytes %d to %d of the dump are not an error completion: %s", at, at+completionSize-1, wrong.Problem)
		} else if err != nil {
			return nil, err
		}
		found = append(found, Completion{
			Syndrome: uint8(e.Syndrome), VendorSyndrome: e.VendorSyndrome,
			HardwareSyndrome: e.HardwareSyndrome, HardwareSyndromeType: e.HardwareSyndromeType,
			Queue: e.Queue, Counter: e.Counter, Operation: e.Op.String(), Meaning: e.Meaning(),
		})
	}
	return found, nil
}
