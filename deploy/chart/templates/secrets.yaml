{{- if not .Values.existingSecret }}
{{- $_ := required "set existingSecret, or secrets.AENV_DATABASE to a postgres:// URL" .Values.secrets.AENV_DATABASE }}
{{- $_ := required "set existingSecret, or secrets.AENV_API_KEY" .Values.secrets.AENV_API_KEY }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "aenv.labels" (list . "secrets") | nindent 4 }}
data:
  {{- range $name, $value := .Values.secrets }}
  {{ $name | quote }}: {{ $value | toString | b64enc | quote }}
  {{- end }}
{{- end }}
{{- if .Values.nodes.tls }}
{{- $name := printf "%s-node-tls" .Release.Name }}
---
# Gateways know a node's certificate from the database, so its names and its dates do not matter.
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name | quote }}
  labels: {{- include "aenv.labels" (list . "secrets") | nindent 4 }}
{{- with lookup "v1" "Secret" .Release.Namespace $name }}
data: {{ toJson .data }}
{{- else }}
{{- $certificate := genSelfSignedCert "aenv-node" nil nil 3650 }}
data:
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
{{- end }}
{{- end }}
