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
      rules:
        prometheus:
          files: ["$all", "!**/pkg/metrics/**", "!**/cmd/hcactl/**", "!**/examples/**", "!**/test/**", "!**/bench/**"]
          deny:
            - pkg: github.com/prometheus
              desc: only pkg/metrics and hcactl import Prometheus
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
run:
  allow-parallel-runners: true
