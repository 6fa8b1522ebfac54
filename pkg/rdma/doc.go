// Package rdma connects by address, through the connection manager that librdmacm speaks.
//
// [Dial] and [Listen] give a [Conn]: a connected queue pair, with private data from
// the peer and, if the peer offered it, memory to read and write. [DialStream] and
// [ListenStream] give a [net.Conn], over which net/http and the like run unchanged.
//
// An address is "192.0.2.7:7471" or "[fe80::1]:7471", and on InfiniBand "[GID]:7471".
// The port numbers are the connection manager's own, and have nothing to do with TCP's.
//
// RoCE and InfiniBand neither authenticate nor encrypt. See docs/connections.md.
package rdma
