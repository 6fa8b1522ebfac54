package main

import (
	"context"
	"fmt"
)

func Example() {
	fmt.Println(write(context.Background(), "emu"))
	// Output:
	// hello, RDMA
	// <nil>
}
