// collector ADDRESS FILE: an OpenTelemetry Collector with the standard OTLP receiver, and an exporter that writes one
// JSON line per sample to FILE. Prints "ready" once it is listening.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/confmap/provider/yamlprovider"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/exporter"
	"go.opentelemetry.io/collector/exporter/xexporter"
	"go.opentelemetry.io/collector/featuregate"
	"go.opentelemetry.io/collector/otelcol"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/service/telemetry"
)

const config = `yaml:{
  receivers: {otlp: {protocols: {http: {endpoint: "%s"}}}},
  exporters: {lines: {}},
  service: {pipelines: {profiles: {receivers: [otlp], exporters: [lines]}}}}`

type lines struct {
	component.StartFunc
	component.ShutdownFunc
	xconsumer.Profiles
}

// fold returns a stack's function names, outermost first, each followed by a semicolon.
func fold(tables pprofile.ProfilesDictionary, index int32) (stack string) {
	for _, location := range tables.StackTable().At(int(index)).LocationIndices().All() {
		for _, line := range tables.LocationTable().At(int(location)).Lines().All() {
			function := tables.FunctionTable().At(int(line.FunctionIndex()))
			stack = tables.StringTable().At(int(function.NameStrindex())) + ";" + stack
		}
	}
	return stack
}

func write(out *json.Encoder, profiles pprofile.Profiles) (err error) {
	tables := profiles.Dictionary()
	text := func(index int32) string { return tables.StringTable().At(int(index)) }
	for _, resource := range profiles.ResourceProfiles().All() {
		for _, profile := range resource.ScopeProfiles().At(0).Profiles().All() {
			kind := profile.SampleType()
			for _, sample := range profile.Samples().All() {
				attributes := map[string]any{}
				for _, index := range sample.AttributeIndices().All() {
					attribute := tables.AttributeTable().At(int(index))
					attributes[text(attribute.KeyStrindex())] = attribute.Value().AsRaw()
				}
				err = errors.Join(err, out.Encode(map[string]any{
					"resource":   resource.Resource().Attributes().AsRaw(),
					"attributes": attributes,
					"type":       text(kind.TypeStrindex()) + "/" + text(kind.UnitStrindex()),
					"stack":      fold(tables, sample.StackIndex()),
					"value":      sample.Values().At(0),
				}))
			}
		}
	}
	return err
}

func factories() (otelcol.Factories, error) {
	noConfig := func() component.Config { return &struct{}{} }
	create := func(context.Context, exporter.Settings, component.Config) (xexporter.Profiles, error) {
		file, err := os.Create(os.Args[2])
		if err != nil {
			return nil, err
		}
		consumer, err := xconsumer.NewProfiles(func(_ context.Context, profiles pprofile.Profiles) error {
			return write(json.NewEncoder(file), profiles)
		})
		return lines{Profiles: consumer}, err
	}
	in := otlpreceiver.NewFactory()
	out := xexporter.NewFactory(component.MustNewType("lines"), noConfig,
		xexporter.WithProfiles(create, component.StabilityLevelDevelopment))
	return otelcol.Factories{
		Receivers: map[component.Type]receiver.Factory{in.Type(): in},
		Exporters: map[component.Type]exporter.Factory{out.Type(): out},
		Telemetry: telemetry.NewFactory(noConfig),
	}, nil
}

func main() {
	if err := featuregate.GlobalRegistry().Set("service.profilesSupport", true); err != nil {
		log.Fatal(err)
	}
	collector, err := otelcol.NewCollector(otelcol.CollectorSettings{
		Factories: factories,
		ConfigProviderSettings: otelcol.ConfigProviderSettings{ResolverSettings: confmap.ResolverSettings{
			URIs:              []string{fmt.Sprintf(config, os.Args[1])},
			ProviderFactories: []confmap.ProviderFactory{yamlprovider.NewFactory()},
		}},
	})
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		for collector.GetState() != otelcol.StateRunning {
			time.Sleep(10 * time.Millisecond)
		}
		fmt.Println("ready")
	}()
	if err := collector.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
