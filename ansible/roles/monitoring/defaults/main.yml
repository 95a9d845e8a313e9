---
monitoring_nodes: "{{ groups[weirline_group | default('weirline')] }}"
monitoring_prometheus_dir: /etc/prometheus/weirline
monitoring_prometheus_group: prometheus
monitoring_dashboard_dir: /var/lib/grafana/dashboards
monitoring_reload: [prometheus]
