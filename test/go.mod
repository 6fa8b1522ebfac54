module github.com/mlx5/mlx5/test

go 1.26.0

require (
	github.com/google/gopacket v1.1.19
	github.com/mlx5/mlx5 v0.0.0
	golang.org/x/sys v0.50.0
)

replace github.com/mlx5/mlx5 => ../
