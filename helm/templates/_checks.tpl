{{/* Refuses values that would leak a secret, or install pods that can't work. */}}
{{- define "rotwatch.check" -}}
{{- $values := .Values -}}
{{- $config := $values.config -}}
{{- include "rotwatch.refuseSecrets" (list "config" $config) -}}
{{- if $config.instance -}}
  {{- fail "config.instance must differ between pods, so the chart sets it to each pod's name" -}}
{{- end -}}
{{- if ($config.http).listen -}}
  {{- fail "the chart sets config.http.listen: for another port, set service.port" -}}
{{- end -}}
{{- if not (or ($config.kafka).brokers (hasKey $values.secrets "kafka.brokers")) -}}
  {{- fail "set config.kafka.brokers: the chart doesn't run rotwatch standalone" -}}
{{- end -}}
{{- if and $values.history.enabled (not (or ($config.clickhouse).url (hasKey $values.secrets "clickhouse.url"))) -}}
  {{- fail "set config.clickhouse.url, or history.enabled=false" -}}
{{- end -}}
{{- if and $values.api.enabled (not (or $values.tokenSecret ($config.http).allow_unauthenticated)) -}}
  {{- fail "set tokenSecret, or config.http.allow_unauthenticated=true" -}}
{{- end -}}
{{- if or (hasKey $values.secrets "http.read_token") (hasKey $values.secrets "http.ingest_token") (hasKey $values.secrets "http.admin_token") -}}
  {{- fail "the tokens come from tokenSecret, not from secrets" -}}
{{- end -}}
{{- if and $values.trigger.enabled (not (or $values.trigger.args ($config.trigger).route ($config.trigger).notify)) -}}
  {{- fail "the trigger has nothing to call: set trigger.args, config.trigger.route or config.trigger.notify" -}}
{{- end -}}
{{- if and $values.alerts.enabled (not $values.serviceMonitor.enabled) -}}
  {{- fail "alerts select the ServiceMonitor's labels: set serviceMonitor.enabled=true" -}}
{{- end -}}
{{- if and $values.keda.enabled (gt (int $values.keda.minReplicas) (int $values.keda.maxReplicas)) -}}
  {{- fail "keda.minReplicas is above keda.maxReplicas" -}}
{{- end -}}
{{- end }}

{{/* Takes a path and the value there. Labels are users' own words, and may be called anything. */}}
{{- define "rotwatch.refuseSecrets" -}}
{{- $path := first . -}}
{{- $value := last . -}}
{{- if or (kindIs "map" $value) (kindIs "slice" $value) -}}
  {{- range $key, $inner := $value -}}
    {{- if ne (toString $key) "labels" -}}
      {{- include "rotwatch.refuseSecrets" (list (print $path "." $key) $inner) -}}
    {{- end -}}
  {{- end -}}
{{- else if and $value (or (regexMatch "[._](password|passphrase|secret|slack|token|key\\.pem|oauthbearer\\.config)$" $path) (regexMatch "://[^/]*@" (toString $value))) -}}
  {{- fail (print $path " would be stored in a ConfigMap: name a Secret in `secrets` or `tokenSecret`, or mount one and give the key's _file form") -}}
{{- end -}}
{{- end }}
