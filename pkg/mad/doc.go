// Package mad sends and answers InfiniBand management datagrams (MADs).
//
// An [Agent] owns a [Transport], normally QP0 and QP1 of an open port. It hands
// unsolicited MADs to the handler of their class and carries long messages with
// the reliable multi-packet protocol (RMPP). A [Client] on top of it runs
// transactions: it keeps a window of requests in flight, repeats them, and
// follows BUSY and redirection. Subnet management, subnet administration and
// performance management attributes are plain structs; see [Attribute].
//
// Package fabric builds discovery and diagnostics on these.
package mad
