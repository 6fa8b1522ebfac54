package mad

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
)

// Administrator returns the address of the subnet administrator.
func (c *Client) Administrator() (Addr, error) {
	s, err := c.agent.Subnet()
	if err == nil && s.ManagerAt == 0 {
		err = ErrNoSubnetManager
	}
	return Addr{LID: s.ManagerAt, SL: s.ManagerSL}, err
}

// Record is a pointer to a [NodeRecord], a [PathRecord] or a [MulticastMember].
type Record[T any] interface {
	*T
	Attribute
	record()
}

func (*NodeRecord) record()      {}
func (*PathRecord) record()      {}
func (*MulticastMember) record() {}

// Records asks the subnet administrator for every record that agrees with like
// in the fields of mask. No match gives an empty table and no error.
func Records[T any, P Record[T]](ctx context.Context, c *Client, like P, mask Mask) ([]T, error) {
	response, err := c.administer(ctx, MethodGetTable, like, mask)
	if errors.Is(err, ErrNoRecords) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return Table[T, P](response)
}

// Table reads the records in a response to GetTable.
func Table[T any, P Record[T]](m *Message) ([]T, error) {
	kind := P(new(T))
	if err := m.carries(kind); err != nil || len(m.Data) == 0 {
		return nil, err
	}
	size := kind.describe().size
	// Only RMPP says how many records there are. The last may lack its padding.
	if rest := len(m.Data) % max(m.RecordSize, 1); !m.Segmented || m.RecordSize < size || rest > 0 && rest < size {
		return nil, m.failed(fmt.Errorf("%w: %d bytes are no table of records of %d", ErrMalformed, len(m.Data), m.RecordSize))
	}
	records := make([]T, (len(m.Data)+m.RecordSize-1)/m.RecordSize)
	for i := range records {
		P(&records[i]).fields(codec{b: m.Data[i*m.RecordSize:]})
	}
	return records, nil
}

// Path returns a path from this port to the port with a GID, usable in both directions.
func (c *Client) Path(ctx context.Context, to netip.Addr) (PathRecord, error) {
	s, err := c.agent.Subnet()
	if err != nil {
		return PathRecord{}, err
	}
	p := PathRecord{SGID: s.GID, DGID: to, Reversible: true, NumPaths: 1}
	if err := c.update(ctx, MethodGet, &p, PathBySGID|PathByDGID|PathByReversible|PathByNumPaths); err != nil {
		return PathRecord{}, fmt.Errorf("path from %v to %v: %w", s.GID, to, err)
	}
	return p, nil
}

// Join adds a port to a multicast group and completes m from the answer. MGID,
// PortGID and JoinState always count; to create a group, mask names what else does.
func (c *Client) Join(ctx context.Context, m *MulticastMember, mask Mask) error {
	return c.update(ctx, MethodSet, m, mask|membership)
}

// Leave undoes [Client.Join].
func (c *Client) Leave(ctx context.Context, m MulticastMember) error {
	return c.update(ctx, MethodDelete, &m, membership)
}

const membership = MemberByMGID | MemberByPortGID | MemberByJoinState

func (c *Client) update(ctx context.Context, method Method, record Attribute, mask Mask) error {
	response, err := c.administer(ctx, method, record, mask)
	if err != nil {
		return err
	}
	return response.Decode(record)
}

func (c *Client) administer(ctx context.Context, method Method, record Attribute, mask Mask) (*Message, error) {
	to, err := c.Administrator()
	if err != nil {
		return nil, err
	}
	request := Request(to, method, 0, record)
	request.Mask = mask
	return c.Do(ctx, &request)
}
