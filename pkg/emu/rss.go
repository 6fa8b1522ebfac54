package emu

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// queueTable is an RQT.
type queueTable struct {
	object
	queues  []*ethernetRQ
	maxSize uint64
}

// receiveInterface is a TIR.
type receiveInterface struct {
	object
	context []byte
	domain  *object
	queue   *ethernetRQ // or
	table   *queueTable
}

func init() {
	register(prm.CmdOpCreateRQT, prm.CreateRQTIn.Layout, prm.CreateRQTOut.Layout, (*Card).createRQT)
	register(prm.CmdOpModifyRQT, prm.ModifyRQTIn.Layout, prm.ModifyRQTOut.Layout, (*Card).modifyRQT)
	register(prm.CmdOpDestroyRQT, prm.DestroyRQTIn.Layout, prm.DestroyRQTOut.Layout, func(c *Card, cmd *command) error {
		return c.rqts.destroy(c, cmd, prm.DestroyRQTIn.RQTN)
	})
	register(prm.CmdOpCreateTIR, prm.CreateTIRIn.Layout, prm.CreateTIROut.Layout, (*Card).createTIR)
	register(prm.CmdOpModifyTIR, prm.ModifyTIRIn.Layout, prm.ModifyTIROut.Layout, (*Card).modifyTIR)
	register(prm.CmdOpDestroyTIR, prm.DestroyTIRIn.Layout, prm.DestroyTIROut.Layout, func(c *Card, cmd *command) error {
		return c.tirs.destroy(c, cmd, prm.DestroyTIRIn.TIRN)
	})
}

func (c *Card) readQueues(context []byte, maxSize uint64) (queues []*ethernetRQ, uses []*object, err error) {
	size, list := prm.RQTC.RQTActualSize.Get(context), context[prm.RQTC.ByteSize:]
	if bits.OnesCount64(size) != 1 || size > maxSize || size > uint64(len(list))/4 {
		return nil, nil, refuse(badParameter, "rqt_actual_size %d is not a power of two within the list and rqt_max_size", size)
	}
	for i := range size {
		q, err := c.rqs.get(be.Uint32(list[4*i:]))
		if err != nil {
			return nil, nil, err
		}
		queues, uses = append(queues, q), append(uses, q.base())
	}
	return queues, uses, nil
}

func (c *Card) createRQT(cmd *command) error {
	context := tail(prm.CreateRQTIn.RQTContext, cmd.in)
	size := prm.RQTC.RQTMaxSize.Get(context)
	queues, uses, err := c.readQueues(context, size)
	if err = cmp.Or(within(prm.RQTC.RQTMaxSize, context, 1, uint64(c.limit(prm.CmdHCACap.LogMaxRQTSize))), err); err != nil {
		return err
	}
	return c.rqts.create(c, cmd, prm.CreateRQTOut.RQTN, &queueTable{queues: queues, maxSize: size}, uses...)
}

func (c *Card) modifyRQT(cmd *command) error {
	t, err := c.rqts.get(prm.ModifyRQTIn.RQTN.Uint32(cmd.in))
	if err != nil || !prm.RQTBitmask.RQNList.Bool(prm.ModifyRQTIn.Bitmask.Bytes(cmd.in)) {
		return err
	}
	queues, uses, err := c.readQueues(tail(prm.ModifyRQTIn.Ctx, cmd.in), t.maxSize)
	if err == nil {
		t.release()
		t.use(uses...)
		t.queues = queues
	}
	return err
}

func checkHash(context []byte) error {
	return cmp.Or(within(prm.TIRC.RxHashFn, context, 0, prm.RxHashFnToeplitz), within(prm.TIRC.PacketMergeMask, context, 0, 0))
}

func (c *Card) createTIR(cmd *command) error {
	t := &receiveInterface{context: prm.CreateTIRIn.Ctx.Bytes(cmd.in)}
	var noDomain, noTarget error
	t.domain, noDomain = c.domains.get(prm.TIRC.TransportDomain.Uint32(t.context))
	if prm.TIRC.DispType.Get(t.context) == prm.TIRCDispTypeDirect {
		t.queue, noTarget = c.rqs.get(prm.TIRC.InlineRQN.Uint32(t.context))
	} else {
		t.table, noTarget = c.rqts.get(prm.TIRC.IndirectTable.Uint32(t.context))
	}
	if err := cmp.Or(within(prm.TIRC.DispType, t.context, 0, prm.TIRCDispTypeIndirect), noDomain, noTarget, checkHash(t.context)); err != nil {
		return err
	}
	if t.queue != nil {
		return c.tirs.create(c, cmd, prm.CreateTIROut.TIRN, t, t.domain, t.queue.base())
	}
	return c.tirs.create(c, cmd, prm.CreateTIROut.TIRN, t, t.domain, t.table.base())
}

func (c *Card) modifyTIR(cmd *command) error {
	given, mask := prm.ModifyTIRIn.Ctx.Bytes(cmd.in), prm.ModifyTIRIn.Bitmask.Bytes(cmd.in)
	t, err := c.tirs.get(prm.ModifyTIRIn.TIRN.Uint32(cmd.in))
	if err = cmp.Or(err, checkHash(given)); err != nil {
		return err
	}
	if prm.ModifyTIRBitmask.SelfLbEn.Bool(mask) {
		copyFields(t.context, given, []field{prm.TIRC.SelfLbBlock})
	}
	if prm.ModifyTIRBitmask.Hash.Bool(mask) {
		copyFields(t.context, given, []field{prm.TIRC.RxHashFn, prm.TIRC.RxHashSymmetric, prm.TIRC.RxHashToeplitzKey, prm.TIRC.RxHashFieldSelectorOuter})
	}
	return nil
}

// dispatch hands a frame to one of a TIR's queues.
func (c *Card) dispatch(t *receiveInterface, a *arrival) {
	// For all its name, a bit of self_lb_block lets frames of the TIR's own domain in: see mlx5e_refresh_tirs.
	allowed := uint64(prm.TIRCSelfLbBlockBlockUnicast)
	if isMulticast(a.frame) {
		allowed = prm.TIRCSelfLbBlockBlockMulticast
	}
	if a.from == loopedFrom(t.domain) && prm.TIRC.SelfLbBlock.Get(t.context)&allowed == 0 {
		return
	}
	var e completion
	q := t.queue
	if q == nil {
		hash, kind := t.hash(&a.headers)
		be.PutUint32(e[cqeHash:], hash)
		e[cqeHashType] = kind
		q = t.table.queues[hash&uint32(len(t.table.queues)-1)]
	}
	c.deliverFrame(q, a, &e)
}

// hash returns 0 for a frame of another kind than the TIR's one.
func (t *receiveInterface) hash(h *headers) (hash uint32, kind byte) {
	const addresses, ports, ipShift, portShift = 3, 3 << 2, 2, 6
	selector, function := prm.TIRC.RxHashFieldSelectorOuter.Bytes(t.context), prm.TIRC.RxHashFn.Get(t.context)
	selected, ipv6, udp := prm.RxHashFieldSelect.SelectedFields.Get(selector), prm.RxHashFieldSelect.L3ProtType.Get(selector), prm.RxHashFieldSelect.L4ProtType.Get(selector)
	if function == prm.RxHashFnNone || h.version != [...]int{4, 6}[ipv6] {
		return 0, 0
	}
	if h.transport == nil || h.protocol != [...]byte{protocolTCP, protocolUDP}[udp] {
		selected &^= ports
	}
	var room [2*16 + 2*2]byte
	input, symmetric := room[:0], prm.TIRC.RxHashSymmetric.Bool(t.context)
	if selected&addresses != 0 {
		input, kind = appendPair(input, h.source, h.target, selected, symmetric), byte(prm.CQERSSIpv4+ipv6)<<ipShift
	}
	if selected&ports != 0 {
		input, kind = appendPair(input, h.transport[:2], h.transport[2:4], selected>>2, symmetric), kind|byte(prm.CQERSSL4TCP+udp)<<portShift
	}
	if function == prm.RxHashFnToeplitz {
		return toeplitz(prm.TIRC.RxHashToeplitzKey.Bytes(t.context), input), kind
	}
	for _, b := range input {
		hash ^= uint32(bits.Reverse8(b))
	}
	return hash, kind
}

// appendPair appends what is selected of a source and a target. A symmetric hash takes
// their OR and XOR, which is how Linux's ethtool describes these cards.
func appendPair(input, source, target []byte, selected uint64, symmetric bool) []byte {
	start := len(input)
	input = append(append(input, source...), target...)
	if symmetric {
		for i := range source {
			input[start+i], input[start+len(source)+i] = source[i]|target[i], source[i]^target[i]
		}
	}
	if selected&2 == 0 {
		input = input[:start+len(source)]
	}
	if selected&1 == 0 {
		input = slices.Delete(input, start, start+len(source))
	}
	return input
}

// toeplitz takes a key at least four bytes longer than its input.
func toeplitz(key, input []byte) (hash uint32) {
	for i, b := range input {
		window := uint64(be.Uint32(key[i:]))<<8 | uint64(key[i+4])
		for ; b != 0; b &= b - 1 {
			hash ^= uint32(window >> (1 + bits.TrailingZeros8(b)))
		}
	}
	return hash
}
