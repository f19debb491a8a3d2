{{/* Takes the root context, and a component's name. */}}
{{- define "aenv.labels" -}}
app.kubernetes.io/name: aenv
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{- define "aenv.variables" -}}
{{- range $name, $value := . }}
- name: {{ $name | quote }}
  value: {{ $value | toString | quote }}
{{- end }}
{{- end }}

{{/* Takes the root context, and the keys of the Secret that a role may see. The first is required. */}}
{{- define "aenv.secrets" -}}
{{- $root := first . }}
{{- range $index, $key := rest . }}
- name: {{ $key }}
  valueFrom:
    secretKeyRef:
      name: {{ $root.Values.existingSecret | default $root.Release.Name | quote }}
      key: {{ $key }}
      optional: {{ gt $index 0 }}
{{- end }}
{{- end }}

{{- define "aenv.tlsVariables" -}}
{{ include "aenv.variables" (dict "AENV_TLS_CERTIFICATE" "/etc/aenv/tls/tls.crt" "AENV_TLS_KEY" "/etc/aenv/tls/tls.key") }}
{{- end }}

{{- define "aenv.pod" -}}
# A Service called aenv would otherwise set AENV_* variables.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}
