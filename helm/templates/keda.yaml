{{- if and .Values.keda.enabled .Values.score.enabled }}
{{- $keda := .Values.keda }}
{{- $kafka := .Values.config.kafka | default dict }}
{{- $prefix := $kafka.prefix | default "rotwatch" }}
{{- /* KEDA runs in a namespace of its own, where a Service's short name doesn't resolve. */}}
{{- $brokers := list }}
{{- range $kafka.brokers | default "" | nospace | splitList "," | compact }}
{{- $address := regexReplaceAll "^[A-Za-z_]+://" . "" }}
{{- $brokers = append $brokers (regexReplaceAll "^([A-Za-z0-9-]+)(:[0-9]+)?$" $address (print "${1}." $.Release.Namespace ".svc${2}")) }}
{{- end }}
{{- $metadata := merge (deepCopy $keda.metadata) (dict
  "bootstrapServers" (join "," $brokers)
  "consumerGroup" (print $prefix ".score")
  "topic" (($kafka.topics).events | default (print $prefix ".events"))
  "lagThreshold" (int64 $keda.lagThreshold | toString)
  "offsetResetPolicy" "earliest") }}
{{- if not (or $metadata.bootstrapServers $metadata.bootstrapServersFromEnv) }}
{{- $_ := set (unset $metadata "bootstrapServers") "bootstrapServersFromEnv" "ROTWATCH_KAFKA__BROKERS" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "rotwatch.name" . }}-score
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rotwatch.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ include "rotwatch.name" . }}-score
  minReplicaCount: {{ $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- /* A restore makes lag of its own, which must not call for more scorers. */}}
        scaleUp: {stabilizationWindowSeconds: 120}
        scaleDown: {stabilizationWindowSeconds: {{ $keda.scaleDownSeconds }}}
  triggers:
    - type: kafka
      metadata: {{- toYaml $metadata | nindent 8 }}
      {{- with $keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
{{- end }}
