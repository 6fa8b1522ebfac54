version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocognit
    - gocritic
    - intrange
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - revive
    - thelper
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    gocognit:
      min-complexity: 30
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules: # imports point down the table in docs/architecture.md
        vfio:
          files: ["**/pkg/vfio/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/uar
            - pkg: github.com/mlx5/mlx5/pkg/hca
            - pkg: github.com/mlx5/mlx5/pkg/cq
            - pkg: github.com/mlx5/mlx5/pkg/qp
            - pkg: github.com/mlx5/mlx5/pkg/mad
            - pkg: github.com/mlx5/mlx5/pkg/eth
            - pkg: github.com/mlx5/mlx5/pkg/port
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        uar:
          files: ["**/pkg/uar/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/hca
            - pkg: github.com/mlx5/mlx5/pkg/cq
            - pkg: github.com/mlx5/mlx5/pkg/qp
            - pkg: github.com/mlx5/mlx5/pkg/mad
            - pkg: github.com/mlx5/mlx5/pkg/eth
            - pkg: github.com/mlx5/mlx5/pkg/port
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        hca:
          files: ["**/pkg/hca/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/cq
            - pkg: github.com/mlx5/mlx5/pkg/qp
            - pkg: github.com/mlx5/mlx5/pkg/mad
            - pkg: github.com/mlx5/mlx5/pkg/eth
            - pkg: github.com/mlx5/mlx5/pkg/port
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        cq:
          files: ["**/pkg/cq/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/qp
            - pkg: github.com/mlx5/mlx5/pkg/mad
            - pkg: github.com/mlx5/mlx5/pkg/eth
            - pkg: github.com/mlx5/mlx5/pkg/port
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        qp:
          files: ["**/pkg/qp/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/mad
            - pkg: github.com/mlx5/mlx5/pkg/eth
            - pkg: github.com/mlx5/mlx5/pkg/port
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        mad-eth:
          files: ["**/pkg/mad/**", "**/pkg/eth/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/port
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        port:
          files: ["**/pkg/port/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        rdma:
          files: ["**/pkg/rdma/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        shmem:
          files: ["**/pkg/shmem/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/pkg/emu
        metrics-selftest-perf:
          files: ["**/pkg/metrics/**", "**/pkg/selftest/**", "**/pkg/perf/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/emu
        emu-wire:
          files: ["**/pkg/emu/**", "**/pkg/wire/**", "!$test"]
          deny:
            - pkg: github.com/mlx5/mlx5/pkg/uar
            - pkg: github.com/mlx5/mlx5/pkg/hca
            - pkg: github.com/mlx5/mlx5/pkg/cq
            - pkg: github.com/mlx5/mlx5/pkg/qp
            - pkg: github.com/mlx5/mlx5/pkg/mad
            - pkg: github.com/mlx5/mlx5/pkg/eth
            - pkg: github.com/mlx5/mlx5/pkg/port
            - pkg: github.com/mlx5/mlx5/pkg/rdma
            - pkg: github.com/mlx5/mlx5/pkg/shmem
            - pkg: github.com/mlx5/mlx5/pkg/metrics
            - pkg: github.com/mlx5/mlx5/pkg/selftest
            - pkg: github.com/mlx5/mlx5/pkg/perf
            - pkg: github.com/mlx5/mlx5/internal/inflight
        prometheus:
          files: ["$all", "!**/pkg/metrics/**", "!**/cmd/hcactl/**", "!**/examples/**", "!**/test/**", "!**/bench/**"]
          deny:
            - pkg: github.com/prometheus
              desc: only pkg/metrics and hcactl import Prometheus
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: verbs/
        text: underef # in code that cgo generates
formatters:
  enable: [gofmt, goimports]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
run:
  allow-parallel-runners: true
