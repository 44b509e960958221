{{- if .Values.grafana.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rotwatch.name" . }}-grafana
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "rotwatch.labels" . | nindent 4 }}
    {{- with .Values.grafana.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  rotwatch.json: {{ .Files.Get "dashboards/rotwatch.json" | quote }}
{{- end }}
