{{/* A role's pod template. Takes the root context and the role's name. */}}
{{- define "rotwatch.pod" -}}
{{- $root := first . -}}
{{- $role := last . -}}
{{- $all := $root.Values -}}
{{- $own := get $all $role -}}
{{- $pod := dict -}}
{{- range $key, $value := $all }}{{ $_ := set $pod $key $value }}{{ end -}}
{{- range $key, $value := $own }}{{ $_ := set $pod $key $value }}{{ end -}}
{{- range list "env" "volumes" "volumeMounts" -}}
  {{- $_ := set $pod . (concat (get $all . | default list) (get $own . | default list)) -}}
{{- end -}}
{{- $serves := ne $role "trigger" -}}
{{- $secrets := deepCopy $all.secrets -}}
{{- if $all.tokenSecret -}}
  {{- $_ := set $secrets "http.read_token" (dict "name" $all.tokenSecret "key" "read") -}}
{{- end -}}
{{- if and $all.tokenSecret (eq $role "api") -}}
  {{- $_ := set $secrets "http.ingest_token" (dict "name" $all.tokenSecret "key" "ingest") -}}
  {{- $_ := set $secrets "http.admin_token" (dict "name" $all.tokenSecret "key" "admin" "optional" true) -}}
{{- end -}}
{{- if $serves }}{{ $_ := unset $secrets "trigger.secret" }}{{ end -}}
metadata:
  labels:
    {{- include "rotwatch.labels" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
    {{- with $pod.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    {{- /* Pods reload these three sections from the ConfigMap, and so needn't roll for them. */}}
    checksum/config: {{ omit $all.config "model" "policy" "trigger" | toJson | sha256sum | quote }}
    {{- with $pod.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* A daemon stops within 15 seconds. A trigger lets its calls finish. */}}
  terminationGracePeriodSeconds: {{ $serves | ternary 30 (add 15 (($all.config.trigger).timeout_seconds | default 30)) }}
  securityContext: {{ toJson $pod.podSecurityContext }}
  {{- range $key := list "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- with get $pod $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  topologySpreadConstraints:
    {{- with $pod.topologySpreadConstraints }}{{ toYaml . | nindent 4 }}{{ else }}
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "rotwatch.selector" $root | nindent 10 }}
          app.kubernetes.io/component: {{ $role }}
    {{- end }}
  containers:
    - name: rotwatch
      image: {{ print $all.image.repository ":" ($all.image.tag | default $root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      {{- $command := $serves | ternary (list "serve" "--roles" $role) (concat (list "trigger" "--listen" "0.0.0.0:7411") ($own.args | default list)) }}
      args: {{ concat (list "--config" "/etc/rotwatch/rotwatch.toml") $command | toJson }}
      env:
        - name: ROTWATCH_INSTANCE
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        {{- range $setting, $secret := $secrets }}
        - name: {{ include "rotwatch.variable" $setting }}
          valueFrom: {secretKeyRef: {{ toJson $secret }}}
        {{- end }}
        {{- with $pod.env }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - {name: http, containerPort: 7411}
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      {{- if not $serves }}
      workingDir: /var/lib/rotwatch
      {{- end }}
      {{- if eq $role "api" }}
      {{- /* Requests keep coming until every node has heard that the pod is leaving. */}}
      lifecycle:
        preStop: {exec: {command: [sleep, "5"]}}
      {{- end }}
      resources: {{ $pod.resources | default dict | toJson }}
      securityContext: {{ toJson $pod.securityContext }}
      volumeMounts:
        - {name: config, mountPath: /etc/rotwatch, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        {{- if not $serves }}
        - {name: calls, mountPath: /var/lib/rotwatch}
        {{- end }}
        {{- with $pod.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: config
      configMap: {name: {{ include "rotwatch.name" $root }}}
    - name: tmp
      emptyDir: {}
    {{- with $pod.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
