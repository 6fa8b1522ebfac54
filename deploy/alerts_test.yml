# Each alert sees one card just short of its level and one past it.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'mlx5_up{device="good"}', values: 1x30}
      - {series: 'mlx5_up{device="bad"}', values: 1x5 0x25}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5CardFailed", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_firmware_healthy{device="good"}', values: 1x30}
      - {series: 'mlx5_firmware_healthy{device="bad"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5FirmwareUnhealthy", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_state_id{device="good"}', values: 1 4x30}
      - {series: 'mlx5_state_id{device="bad"}', values: 2x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5LinkNotActive", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_link_downed_total{device="good"}', values: 3x30}
      - {series: 'mlx5_link_downed_total{device="bad"}', values: 3x13 4x15}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5LinkWentDown", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_excessive_buffer_overrun_errors_total{device="good"}', values: 3x30}
      - {series: 'mlx5_excessive_buffer_overrun_errors_total{device="bad"}', values: 3x13 4x15}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5BufferOverruns", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_local_link_integrity_errors_total{device="good"}', values: 3x30}
      - {series: 'mlx5_local_link_integrity_errors_total{device="bad"}', values: 3x13 4x15}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5LinkIntegrityErrors", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_symbol_error_total{device="good"}', values: 0+7x30}
      - {series: 'mlx5_symbol_error_total{device="bad"}', values: 0+9x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5SymbolErrors", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_rnr_nak_retry_packets_received_total{device="good"}', values: 3x30}
      - {series: 'mlx5_rnr_nak_retry_packets_received_total{device="bad"}', values: 3x13 4x15}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5ReceiverNotReady", device="bad", severity="warning"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_req_transport_retries_exceeded_total{device="good"}', values: 3x30}
      - {series: 'mlx5_req_transport_retries_exceeded_total{device="bad"}', values: 3x13 4x15}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5RetriesExhausted", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_link_error_recovery_total{device="good"}', values: 0+4x30}
      - {series: 'mlx5_link_error_recovery_total{device="bad"}', values: 0+6x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5LinkRecoveries", device="bad", severity="warning"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_port_errors_received_total{device="good"}', values: 0+540x30}
      - {series: 'mlx5_port_errors_received_total{device="bad"}', values: 0+660x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5ReceiveErrors", device="bad", severity="warning"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_port_discards_transmitted_total{device="good"}', values: 0+5400x30}
      - {series: 'mlx5_port_discards_transmitted_total{device="bad"}', values: 0+6600x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5TransmitDiscards", device="bad", severity="warning"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_local_ack_timeout_errors_total{device="good"}', values: 0+54x30}
      - {series: 'mlx5_local_ack_timeout_errors_total{device="bad"}', values: 0+66x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5AckTimeouts", device="bad", severity="warning"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_roce_slow_restart_used_total{device="good"}', values: 0+540x30}
      - {series: 'mlx5_roce_slow_restart_used_total{device="bad"}', values: 0+660x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5SlowRestarts", device="bad", severity="warning"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_temperature_celsius{device="good"}', values: 99x30}
      - {series: 'mlx5_temperature_celsius{device="bad"}', values: 101x30}
      - {series: 'mlx5_temperature_critical_celsius{device="good"}', values: 105x30}
      - {series: 'mlx5_temperature_critical_celsius{device="bad"}', values: 105x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5TooHot", device="bad", severity="critical"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'mlx5_read_errors_total{device="good"}', values: 0 1x30}
      - {series: 'mlx5_read_errors_total{device="bad"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname, device, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="Mlx5ReadingsMissing", device="bad", severity="warning"}', value: 1}]
