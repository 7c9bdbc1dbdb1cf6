# Qwen3-Omni with its thinker on two GPUs, and two talkers on a third. It has not been run: see docs/deploy.md.
#
#   docker build -t antiphon:0.1.0 .    # and make the image known to your cluster
#   kubectl create secret generic antiphon-api --from-file=key=key.txt
#   kubectl apply -f examples/kuberay/qwen3-omni.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: antiphon}
data:
  deploy.yaml: |
    stages:
      - {stage_id: 0, devices: "0,1", tensor_parallel_size: 2}
      - {stage_id: 1, devices: "2", num_replicas: 2}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: antiphon}
spec:
  # Ray's ports run any code. KubeRay makes a token, in the secret antiphon, and gives it to every pod.
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", include-dashboard: "false", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: head
            image: antiphon:0.1.0
            env:  # A silent node's workers are moved after about 15 s, where Ray would wait a minute.
              - {name: RAY_health_check_period_ms, value: "1000"}
              - {name: RAY_health_check_timeout_ms, value: "2000"}
              - {name: RAY_worker_niceness, value: "0"}
            ports: [{name: gcs-server, containerPort: 6379}]
            resources: {limits: {cpu: "1", memory: 4Gi}}
            # KubeRay's own probes ask Ray's dashboard, which the image lacks.
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 30}
  workerGroupSpecs:
    # The API process must be on a node of the cluster. This one offers Ray nothing to run workers on.
    - groupName: api
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {num-cpus: "0", node-manager-port: "6380"}
      template:
        metadata:
          annotations: {ray.io/overwrite-container-cmd: "true"}
        spec:
          securityContext: {fsGroup: 1000}  # The image's user, who saves the voices
          containers:
            - name: api
              image: antiphon:0.1.0
              command: [bash, -c]
              args:
                - >-
                  eval "${KUBERAY_GEN_RAY_START_CMD/--block/}" &&
                  exec antiphon serve Qwen/Qwen3-Omni-30B-A3B-Instruct --host 0.0.0.0 --device cuda
                  --deploy-config /etc/antiphon/deploy.yaml --distributed-executor-backend ray --ray-address auto
              env:
                - name: VLLM_API_KEY
                  valueFrom: {secretKeyRef: {name: antiphon-api, key: key}}
              ports: [{name: http, containerPort: 8000}]
              resources: {limits: {cpu: "2", memory: 4Gi}}
              volumeMounts:
                - {name: deploy, mountPath: /etc/antiphon}
                - {name: voices, mountPath: /home/antiphon/.local/share/antiphon}
              readinessProbe: {httpGet: {path: /health, port: 8000}}
              livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 30}
          volumes:
            - {name: deploy, configMap: {name: antiphon}}
            - {name: voices, persistentVolumeClaim: {claimName: antiphon-voices}}
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 4
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          containers:
            - name: workers
              image: antiphon:0.1.0
              resources: {limits: {cpu: "8", memory: 96Gi, nvidia.com/gpu: "2"}}
              # Each new pod downloads the model. A shared volume here would spare that.
              volumeMounts: [{name: cache, mountPath: /home/antiphon/.cache}]
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 30}
          volumes: [{name: cache, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: antiphon}
spec:
  selector: {ray.io/cluster: antiphon, ray.io/group: api}
  ports: [{name: http, port: 8000}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: antiphon-voices}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 4Gi}}
---
# Only the cluster's own pods reach Ray. The network plug-in must enforce policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: antiphon-ray}
spec:
  podSelector: {matchLabels: {ray.io/cluster: antiphon}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {ray.io/cluster: antiphon}}}]
---
# The namespace's pods reach the API, which asks for its key. Add your gateway's namespace here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: antiphon-api}
spec:
  podSelector: {matchLabels: {ray.io/cluster: antiphon, ray.io/group: api}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
      ports: [{port: 8000}]
