package vfio_test

import (
	"fmt"
	"log"

	"github.com/mlx5/mlx5/pkg/vfio"
)

func ExampleParseName() {
	name, err := vfio.ParseName("3B:00.2, MTU=9000")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(name.Address, name.Settings["mtu"])
	// Output: 0000:3b:00.2 9000
}

func ExampleDiagnose() {
	findings, err := vfio.Diagnose("3b:00.2")
	if err != nil {
		log.Fatal(err)
	}
	for _, finding := range findings {
		if finding.Severity == vfio.Problem {
			fmt.Println(finding.Detail, "-", finding.Remedy)
		}
	}
}
