# Mainstay on a cluster with NVIDIA's device plugin. Put in your image, and then:
#
#   kubectl create secret generic chat --from-literal=API_KEY="$API_KEY" --from-literal=HF_TOKEN="$HF_TOKEN"
#   kubectl apply --filename kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 1
  # How long a rollout waits for the download and the load before it reports a failure. Nothing is killed for it.
  progressDeadlineSeconds: 3600
  strategy:
    # An update needs one free GPU. Without one, swap these numbers.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      # Or a Service named `mainstay` would set variables that look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop sleep, the drain, and the 5 s that the server may take to end after it.
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: mainstay
          image: registry.example.com/mainstay:gpu
          args: ["--model-id", "HuggingFaceTB/SmolLM2-135M-Instruct", "--port", "8080"]
          env:
            - name: MAINSTAY_DRAIN_SECONDS
              value: "25"
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: chat, key: API_KEY}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: chat, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "3"}
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
          # /metrics answers within seconds of the start, so no download is too long for this probe.
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # /ping stays 200 through a short heal, in which new requests wait.
          readinessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Not /ping, which is 503 during a download or a long heal. The server exits when it cannot heal, so this
          # looks only for what it cannot mend: no answer at all, or a frozen supervisor.
          livenessProbe:
            exec:
              command:
                - sh
                - -c
                - >-
                  status=$(printf 'x-api-key: %s' "$API_KEY" |
                  curl --fail --silent --max-time 8 --noproxy '*' --header @- http://127.0.0.1:8080/status) &&
                  ! printf %s "$status" | grep --quiet '"state":"unsupervised"'
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # A draining server refuses new requests, so the Service must first stop sending them.
            preStop:
              exec:
                command: ["sleep", "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # With a PersistentVolumeClaim here, a new pod need not download the model again.
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        # NCCL's buffers, with several GPUs.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  selector: {app: chat}
  ports:
    - {name: http, port: 80, targetPort: http}
