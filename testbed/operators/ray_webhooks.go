// Serves KubeRay's admission webhooks on loopback. Its operator can only listen on every address.
package main

import (
	"flag"

	rayv1 "github.com/ray-project/kuberay/ray-operator/apis/ray/v1"
	webhooks "github.com/ray-project/kuberay/ray-operator/pkg/webhooks/v1"
	"k8s.io/apimachinery/pkg/runtime"
	check "k8s.io/apimachinery/pkg/util/runtime"
	ctrl "sigs.k8s.io/controller-runtime"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
)

func main() {
	port := flag.Int("port", 0, "")
	certificates := flag.String("cert-dir", "", "")
	flag.Parse()

	scheme := runtime.NewScheme()
	check.Must(rayv1.AddToScheme(scheme))
	server := webhook.NewServer(webhook.Options{Host: "127.0.0.1", Port: *port, CertDir: *certificates})
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Scheme:        scheme,
		Metrics:       metrics.Options{BindAddress: "0"},
		WebhookServer: server,
	})
	check.Must(err)
	check.Must(webhooks.SetupRayClusterWebhookWithManager(manager))
	check.Must(webhooks.SetupRayJobWebhookWithManager(manager))
	check.Must(webhooks.SetupRayServiceWebhookWithManager(manager))
	check.Must(manager.Start(ctrl.SetupSignalHandler()))
}
