{{- if .Values.alerts.enabled }}
{{- $alerts := .Values.alerts }}
{{- $ours := printf "namespace=%q, job=\"%s-pods\"" .Release.Namespace (include "rotwatch.name" .) }}
{{- $source := concat (list "namespace" "job") $alerts.silenceBy | join ", " }}
{{- $team := concat (list "namespace" "job") $alerts.agents.by | join ", " }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "rotwatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rotwatch.labels" . | nindent 4 }}
    {{- with $alerts.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    - name: rotwatch
      rules:
        {{- range $role := list "api" "normalize" "score" "history" "trigger" }}
        {{- if (get $.Values $role).enabled }}
        - alert: RotwatchDown
          expr: absent(up{ {{- $ours }}, role="{{ $role }}"} == 1)
          for: 5m
          labels: {severity: critical, namespace: {{ quote $.Release.Namespace }}, role: {{ $role }}}
          annotations:
            summary: No pod of this role can be scraped.
        {{- end }}
        {{- end }}
        - alert: RotwatchStalled
          expr: sum without (condition) (rotwatch_condition{ {{- $ours }}, condition=~"starting|stalled|stuck"}) > 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: A part isn't working. The pod's /readyz gives the cause.
        - alert: RotwatchLagging
          expr: sum by (namespace, job, role) (rotwatch_lag_records{ {{- $ours }}}) > {{ int64 $alerts.lagRecords }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A role is behind its topic. Add replicas.
        - alert: RotwatchSlow
          expr: >-
            histogram_quantile(0.99,
            sum by (namespace, job, le) (rate(rotwatch_event_latency_seconds_bucket{ {{- $ours }}}[5m])))
            > {{ $alerts.latencySeconds }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Events wait long to be scored, so advice may come too late.
        - alert: RotwatchRestoring
          expr: rotwatch_restoring_partitions{ {{- $ours }}} > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A scorer is still reading state back, and those partitions' agents get no advice.
        - alert: RotwatchAborting
          expr: rate(rotwatch_aborts_total{ {{- $ours }}}[5m]) > 0.1 * rate(rotwatch_commits_total{ {{- $ours }}}[5m])
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Transactions keep failing. The pod's log gives the cause.
        - alert: RotwatchDeadLetters
          expr: sum by (namespace, job, role) (increase(rotwatch_dead_letters_total{ {{- $ours }}}[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Records were set aside. `rotwatch dead-letters` says why.
        - alert: RotwatchRejecting
          expr: sum by (namespace, job) (increase(rotwatch_rejected_total{ {{- $ours }}}[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Events were refused over HTTP. Their senders were told why.
        {{- /* It holds itself, so that the expiry of the silent sessions doesn't pass for recovery. */}}
        - alert: RotwatchSourceSilent
          expr: >-
            min by ({{ $source }}) (rotwatch_last_event_age_seconds{ {{- $ours }}}) > {{ int64 $alerts.silenceSeconds }}
            and on ({{ $source }})
            (rotwatch_live_agents{ {{- $ours }}} > 0 or ALERTS{alertname="RotwatchSourceSilent", alertstate="firing"})
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Agents stopped sending events without ending their sessions. Check their instrumentation.
        {{- if .Values.trigger.enabled }}
        - alert: RotwatchTriggerStalled
          expr: rotwatch_trigger_stalled{ {{- $ours }}} > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The trigger is paused, capped or cut off, or its settings are bad. Its /readyz gives the cause.
        - alert: RotwatchTriggerFailing
          expr: >-
            sum by (namespace, job)
            (increase(rotwatch_trigger_outcomes_total{ {{- $ours }}, outcome=~"failed|unknown|retrying"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Advice isn't reaching agents. The trigger's output gives the cause.
        {{- end }}
    - name: rotwatch-agents
      rules:
        - alert: RotwatchSessionsUnhealthy
          expr: >-
            sum by ({{ $team }}) (rotwatch_live_agents{ {{- $ours }}, status=~"degraded|critical"})
            / (sum by ({{ $team }}) (rotwatch_live_agents{ {{- $ours }}}) >= {{ int64 $alerts.agents.leastSessions }})
            > {{ $alerts.agents.unhealthyShare }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: '{{ "{{ $value | humanizePercentage }}" }} of these live sessions are degraded or critical.'
        - alert: RotwatchOverflows
          expr: >-
            sum by ({{ $team }}) (increase(rotwatch_overflows_total{ {{- $ours }}}[15m]))
            >= {{ int64 $alerts.agents.overflows }}
          labels: {severity: warning}
          annotations:
            summary: 'Providers refused about {{ "{{ $value | printf \"%.0f\" }}" }} calls as too long in 15 minutes.'
        - alert: RotwatchSpendHigh
          expr: >-
            sum by ({{ $team }}) (increase(rotwatch_cost_usd_total{ {{- $ours }}}[1h]))
            > {{ $alerts.agents.usdPerHour }}
          labels: {severity: warning}
          annotations:
            summary: 'These agents spent about {{ "{{ $value | printf \"%.0f\" }}" }} dollars in the last hour.'
{{- end }}
