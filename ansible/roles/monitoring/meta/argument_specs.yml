---
argument_specs:
  main:
    short_description: Give an installed Prometheus its scrape job and alert rules, and Grafana its dashboard
    options:
      monitoring_nodes:
        description: The inventory's names of the nodes. By default, the whole cluster.
        type: list
        elements: str
      monitoring_prometheus_dir:
        description: Gets scrape.yml, weirline-alerts.yml, the authority, and a token that can only read metrics.
        type: path
        default: /etc/prometheus/weirline
      monitoring_prometheus_group:
        description: The group that may read the token.
        type: str
        default: prometheus
      monitoring_dashboard_dir:
        description: A directory that Grafana provisions dashboards from. Empty leaves the dashboard out.
        type: str
        default: /var/lib/grafana/dashboards
      monitoring_reload:
        description: The services to reload after a change.
        type: list
        elements: str
        default: [prometheus]
