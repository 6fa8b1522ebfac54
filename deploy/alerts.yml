# Alert rules for Prometheus. The levels of the error counters are the defaults of NVIDIA's
# NVSentinel NIC health monitor, where it has one. Test with: promtool test rules alerts_test.yml
groups:
  - name: mlx5
    rules:
      - alert: Mlx5CardFailed
        expr: mlx5_up == 0
        labels: {severity: critical}
        annotations:
          summary: The card has failed or been closed.
          description: The program must open it again. Its log has the cause.
      - alert: Mlx5FirmwareUnhealthy
        expr: mlx5_firmware_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Firmware reports a fault, or its heartbeat has stopped.
          description: mlx5_firmware_syndrome names the fault.
      - alert: Mlx5LinkNotActive
        expr: mlx5_state_id != 4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The port cannot carry traffic.
          description: Check the cable and the switch port, and on InfiniBand the subnet manager.
      - alert: Mlx5LinkWentDown
        expr: increase(mlx5_link_downed_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The link went down.
          description: Check the cable and the switch port.
      - alert: Mlx5BufferOverruns
        expr: increase(mlx5_excessive_buffer_overrun_errors_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The receive buffer overran repeatedly.
          description: Check the PCIe link with hcactl doctor.
      - alert: Mlx5LinkIntegrityErrors
        expr: increase(mlx5_local_link_integrity_errors_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Physical errors passed their threshold.
          description: Replace the cable.
      - alert: Mlx5SymbolErrors
        expr: increase(mlx5_symbol_error_total[1h]) > 120
        labels: {severity: critical}
        annotations:
          summary: Over 120 symbol errors in an hour.
          description: Clean or replace the cable.
      - alert: Mlx5ReceiverNotReady
        expr: increase(mlx5_rnr_nak_retry_packets_received_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A peer had no receive posted.
          description: The peer should post more receives, or sooner.
      - alert: Mlx5RetriesExhausted
        expr: increase(mlx5_req_transport_retries_exceeded_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A connection failed because its peer did not answer.
          description: Check the peer, the route and the MTU.
      - alert: Mlx5LinkRecoveries
        expr: increase(mlx5_link_error_recovery_total[5m]) > 25
        labels: {severity: warning}
        annotations:
          summary: The link recovers from errors over 5 times a minute.
          description: Clean or replace the cable.
      - alert: Mlx5ReceiveErrors
        expr: rate(mlx5_port_errors_received_total[5m]) > 10
        labels: {severity: warning}
        annotations:
          summary: Over 10 damaged packets a second.
          description: Check the cable, and that the MTUs agree.
      - alert: Mlx5TransmitDiscards
        expr: rate(mlx5_port_discards_transmitted_total[5m]) > 100
        labels: {severity: warning}
        annotations:
          summary: The port drops over 100 outgoing packets a second.
          description: The link is down or congested.
      - alert: Mlx5AckTimeouts
        expr: rate(mlx5_local_ack_timeout_errors_total[5m]) > 1
        labels: {severity: warning}
        annotations:
          summary: Acknowledgements time out over once a second.
          description: The network loses packets. Check PFC and ECN along the path.
      - alert: Mlx5SlowRestarts
        expr: rate(mlx5_roce_slow_restart_used_total[5m]) > 10
        labels: {severity: warning}
        annotations:
          summary: Over 10 RoCE slow restarts a second.
          description: The network loses packets. Check PFC and ECN along the path.
      - alert: Mlx5TooHot
        expr: mlx5_temperature_celsius > mlx5_temperature_critical_celsius - 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A sensor is within 5 degrees of its critical temperature.
          description: Check the airflow.
      - alert: Mlx5ReadingsMissing
        expr: increase(mlx5_read_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some counters cannot be read, so their alerts cannot fire.
          description: Run hcactl info when the card is free.
