{{- $gateway := .Values.gateway }}
{{- $labels := include "aenv.labels" (list . "gateway") }}
{{- $name := printf "%s-gateway" .Release.Name | quote }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        aenv/secrets: {{ toJson .Values.secrets | sha256sum }}
    spec:
      {{- include "aenv.pod" . | nindent 6 }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534, fsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: {{ .Values.image | quote }}
          args: [gateway]
          env:
            {{- include "aenv.secrets" (list . "AENV_DATABASE" "AENV_API_KEY") | indent 12 }}
            {{- include "aenv.variables" .Values.env | indent 12 }}
            {{- if $gateway.tlsSecret }}{{ include "aenv.tlsVariables" . | indent 12 }}{{ end }}
          ports: [{name: api, containerPort: 8000}]
          # Neither depends on the database, since traffic to sandboxes goes on without it.
          {{- range list "readinessProbe" "livenessProbe" }}
          {{ . }}:
            httpGet: {path: /health, port: api, scheme: {{ if $gateway.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}}
            timeoutSeconds: 5
          {{- end }}
          lifecycle:
            # The Service stops sending it requests meanwhile.
            preStop: {exec: {command: [sleep, "10"]}}
          resources: {{ toJson $gateway.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      {{- if $gateway.tlsSecret }}
          volumeMounts: [{name: tls, mountPath: /etc/aenv/tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: {{ $gateway.tlsSecret | quote }}}}]
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports: [{name: api, port: {{ $gateway.service.port }}, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ $gateway.maxUnavailable }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
