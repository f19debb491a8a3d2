{{- $nodes := .Values.nodes }}
{{- $store := required "set store to s3://BUCKET/PREFIX" .Values.store }}
{{- $scheme := ternary "HTTPS" "HTTP" $nodes.tls }}
{{- /* After `helm upgrade --reuse-values`, a value that the earlier chart lacked is absent. */}}
{{- $ca := .Values.ca | default dict }}

{{- $defaults := dict "AENV_DRAIN_TIMEOUT" (div (mul $nodes.drainSeconds 2) 3 | max 1) }}
{{- with $nodes.diskReserve }}{{ $_ := set $defaults "AENV_DISK_RESERVE" . }}{{ end }}
{{- with $nodes.denyRanges }}{{ $_ := set $defaults "AENV_DENY_RANGES" (join "," .) }}{{ end }}
{{- with $nodes.sandboxRange }}{{ $_ := set $defaults "AENV_SANDBOX_RANGE" . }}{{ end }}
{{- if .Values.registrySecret }}{{ $_ := set $defaults "DOCKER_CONFIG" "/etc/aenv/docker" }}{{ end }}
{{- if $ca.database }}{{ $_ := set $defaults "PGSSLROOTCERT" "/etc/aenv/database/ca.crt" }}{{ end }}
{{- if $ca.store }}{{ $_ := set $defaults "AWS_CA_BUNDLE" "/etc/aenv/store/ca.crt" }}{{ end }}

{{- $protection := dict }}
{{- if $nodes.protectFromAutoscalers }}
{{- $_ := set $protection "karpenter.sh/do-not-disrupt" "true" }}
{{- /* Cluster Autoscaler ignores safe-to-evict on a DaemonSet's pod. */}}
{{- $_ := set $protection "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "true" }}
{{- end }}
{{- $checksum := dict "aenv/secrets" (omit .Values.secrets "AENV_API_KEY" | toJson | sha256sum) }}

{{- range $name, $pool := $nodes.pools }}
{{- if $pool.enabled }}
{{- $labels := include "aenv.labels" (list $ (printf "node-%s" $name)) }}
{{- $variables := include "aenv.overlay" (list $defaults $.Values.env $pool.env (dict "AENV_STORE" $store)) | fromJson }}
{{- if gt (atoi $variables.AENV_DRAIN_TIMEOUT) (int $nodes.drainSeconds | max 1) }}
{{- fail "AENV_DRAIN_TIMEOUT is above nodes.drainSeconds, so a pod would be killed first; raise nodes.drainSeconds" }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ printf "%s-node-%s" $.Release.Name $name | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $nodes.maxUnavailable }}}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ include "aenv.overlay" (list $protection $nodes.podAnnotations $checksum) }}
    spec:
      {{- include "aenv.pod" $ | nindent 6 }}
      serviceAccountName: {{ $nodes.serviceAccountName | quote }}
      priorityClassName: {{ $nodes.priorityClassName | default "" | quote }}
      nodeSelector: {{ toJson $pool.nodeSelector }}
      tolerations:
        - {key: aenv/pool, operator: Exists}
        {{- range $pool.tolerations }}
        - {{ toJson . }}
        {{- end }}
      terminationGracePeriodSeconds: {{ $nodes.drainSeconds }}
      initContainers: {{ toJson ($nodes.initContainers | default list) }}
      containers:
        - name: node
          image: {{ $.Values.image | quote }}
          args: [node]
          env:
            - {name: AENV_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: AENV_ADVERTISE, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- include "aenv.secrets" (list $ "AENV_DATABASE" "AENV_SECRETS_KEY" "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") | indent 12 }}
            {{- include "aenv.variables" $variables | indent 12 }}
            {{- if $nodes.tls }}{{ include "aenv.tlsVariables" $ | indent 12 }}{{ end }}
          ports: [{name: peers, containerPort: 8000}]
          # There is no liveness probe, since a restart of the container would end its sandboxes.
          readinessProbe:
            httpGet: {path: /ready, port: peers, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson ($pool.resources | default $nodes.resources | default dict) }}
          securityContext: {privileged: true}
          # The usual place is under /dev, where the runtime would leave a file on the host.
          terminationMessagePath: /var/log/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: home, mountPath: /var/lib/aenv}
            # Loop and ublk devices appear while it runs.
            - {name: devices, mountPath: /dev}
            {{- if $nodes.tls }}
            - {name: tls, mountPath: /etc/aenv/tls, readOnly: true}
            {{- end }}
            {{- if $nodes.kernelModules }}
            - {name: kernel-modules, mountPath: /lib/modules, readOnly: true}
            {{- end }}
            {{- if $.Values.registrySecret }}
            - {name: registry-logins, mountPath: /etc/aenv/docker, readOnly: true}
            {{- end }}
            {{- if $ca.database }}
            - {name: database-ca, mountPath: /etc/aenv/database, readOnly: true}
            {{- end }}
            {{- if $ca.store }}
            - {name: store-ca, mountPath: /etc/aenv/store, readOnly: true}
            {{- end }}
            {{- if $ca.registries }}
            - {name: registry-cas, mountPath: /etc/docker/certs.d, readOnly: true}
            {{- end }}
            {{- range $nodes.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: home, hostPath: {path: {{ $pool.home | default "/var/lib/aenv" | quote }}, type: DirectoryOrCreate}}
        - {name: devices, hostPath: {path: /dev}}
        {{- if $nodes.tls }}
        - {name: tls, secret: {secretName: {{ printf "%s-node-tls" $.Release.Name | quote }}}}
        {{- end }}
        {{- with $nodes.kernelModules }}
        - {name: kernel-modules, hostPath: {path: {{ quote . }}}}
        {{- end }}
        {{- with $.Values.registrySecret }}
        - name: registry-logins
          secret: {secretName: {{ quote . }}, items: [{key: .dockerconfigjson, path: config.json}], defaultMode: 0400}
        {{- end }}
        {{- with $ca.database }}
        - {name: database-ca, projected: {sources: [{{ include "aenv.caSource" (list "ca.database" . "ca.crt") }}]}}
        {{- end }}
        {{- with $ca.store }}
        - {name: store-ca, projected: {sources: [{{ include "aenv.caSource" (list "ca.store" . "ca.crt") }}]}}
        {{- end }}
        {{- with $ca.registries }}
        - name: registry-cas
          projected:
            sources:
              {{- range $host, $source := . }}
              - {{ include "aenv.caSource" (list (printf "ca.registries[%q]" $host) $source (printf "%s/ca.crt" $host)) }}
              {{- end }}
        {{- end }}
        {{- range $nodes.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
