# Alerts for kvtierd. They expect the scrape job to be named "kvtier".
groups:
  - name: kvtier
    rules:
      - alert: KvtierDown
        expr: up{job="kvtier"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "kvtierd on {{ $labels.instance }} is down, so its workers compute every prefix."

      - alert: KvtierNotScraped
        expr: absent(up{job="kvtier"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No scrape job is named kvtier, so none of these alerts can fire."

      - alert: KvtierCheckFailing
        expr: kvtier_check_verdict{verdict="fail"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.criterion }} fails on {{ $labels.instance }}; run kvtier check there."

      - alert: KvtierCheckWithoutData
        expr: >-
          kvtier_check_verdict{verdict="no data"} == 1
          and on (instance, job) rate(kvtier_requests_total[30m]) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.criterion }} has too few samples on {{ $labels.instance }} despite traffic."

      - alert: KvtierSsdWritesFailing
        expr: kvtier_ssd_writes_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The SSD on {{ $labels.instance }} takes no writes; kvtier status says why."

      - alert: KvtierSsdOutOfService
        expr: avg_over_time(kvtier_ssd_state{state="out_of_service"}[5m]) > 0.5
        labels: {severity: critical}
        annotations:
          summary: "An SSD on {{ $labels.instance }} fails or hangs, so what it holds is a miss; kvtier status says why."

      - alert: KvtierSsdStalled
        expr: >-
          sum by (instance, job) (kvtier_queue_depth{tier="ssd"}) > 0
          and sum by (instance, job) (increase(kvtier_tier_io_seconds_count{tier="ssd"}[5m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The SSD on {{ $labels.instance }} has finished no transfer in five minutes."

      - alert: KvtierDamagedSegments
        expr: increase(kvtier_tier_events_total{event="eviction", reason="damaged"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Segments on {{ $labels.instance }} could not be read back; check the disk."

      - alert: KvtierTransferErrors
        expr: sum by (instance, job, tier) (rate(kvtier_tier_io_errors_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Transfers of the {{ $labels.tier }} tier keep failing on {{ $labels.instance }}."

      - alert: KvtierBlockedByMaintenance
        expr: rate(kvtier_maintenance_blocked_seconds_total[10m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Transfers on {{ $labels.instance }} wait for the SSD to free RAM; raise --ram or use a faster disk."

      - alert: KvtierNamespacesDiffer
        expr: >-
          sum by (instance, job, tenant, model) (rate(kvtier_tenant_misses_total{reason="other_namespace"}[30m]))
          / sum by (instance, job, tenant, model) (rate(kvtier_tenant_requests_total[30m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Engines of model {{ $labels.model | printf "%q" }} and tenant {{ $labels.tenant | printf "%q" }} on {{ $labels.instance }} cannot share their KV; kvtier ls names the setting that differs.'

      - alert: KvtierSharedStoreBypassed
        expr: avg_over_time(kvtier_remote_in_use[10m]) < 0.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} bypasses the shared store, so it recomputes what other nodes have; kvtier status says why."
