module github.com/mlx5/mlx5/bench

go 1.26.0

require github.com/mlx5/mlx5 v0.0.0

require golang.org/x/sys v0.50.0 // indirect

replace github.com/mlx5/mlx5 => ../
